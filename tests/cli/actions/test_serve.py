"""`serve --detach` and `--stop`, and the addresses that a server prints."""

import os
import re
import signal
import socket
import subprocess
import tempfile

import httpx
import psutil
import pytest

from deltafin.cli.actions import serve
from deltafin.cli.shell import exposure
from deltafin.client.control import lan
from deltafin.client.control.server_launch import stop_server
from deltafin.client.control.server_records import Serving, background_server, find_servers
from deltafin.client.server.page.token import owner_token
from deltafin.tiers.errors import InputError
from support.running import command, run, run_json, started, wait_until

KEY = "key-of-the-test"


@pytest.fixture
def detach(home, tiny_granite):
    yield ["deltafin", "serve", "--detach", "--model", tiny_granite, "--port", 0]
    stop_server(home)


@pytest.mark.slow
def test_a_detached_server_answers_keeps_its_secrets_and_stops_in_order(home, detach):
    first = run(*detach, "--api-key", KEY, "--parallel", 2)
    assert first.returncode == 0, first.stderr
    url, token = re.search(r"(http://\S+)/#token=(\S+)", first.stderr).groups()
    assert token == owner_token(home) and f" at {url}/v1, with the API key." in first.stderr
    assert home.server_log.read_text().splitlines()[0] in first.stderr

    told = run_json("deltafin", "status")["server"]
    assert (told["url"], told["mode"]) == (url, "detached")
    assert os.getsid(told["pid"]) == told["pid"]
    arguments = " ".join(psutil.Process(told["pid"]).cmdline())
    assert "--parallel=2" in arguments
    text = run("deltafin", "status").stdout
    assert f"Server    {url}, pid {told['pid']}" in text

    again = run(*detach)
    assert again.returncode == 0 and "already running" in again.stderr
    assert f"{url}/#token={token}" in again.stderr and "keeps the options" in again.stderr

    body = {"prompt": "Hi", "max_tokens": 100_000, "stream": True, "logit_bias": {0: -100}}
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        assert http.get("/v1/models").status_code == 401
        http.headers["Authorization"] = f"Bearer {KEY}"
        with http.stream("POST", "/v1/completions", json=body) as reply:
            assert stop_server(home) == told["pid"]
            assert b"server_stopping" in reply.read()
    assert list(home.servers.iterdir()) == []
    assert home.server_log.stat().st_mode & 0o077 == 0
    for place in (arguments, text, home.server_log.read_text()):
        assert KEY not in place and token not in place


@pytest.mark.slow
def test_two_starts_at_once_make_one_server_beside_one_in_the_foreground(home, detach):
    line, options = command(*detach), {"stderr": subprocess.PIPE, "text": True}
    with started(line, **options) as one, started(line, **options) as other:
        said = one.communicate(timeout=120)[1] + other.communicate(timeout=120)[1]
    assert said.count("already running") == 1 and said.count("#token=") == 2
    killed = background_server(home).pid
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: not find_servers(home))

    with started([word for word in line if word != "--detach"], **options) as here:
        assert next(text for text in here.stderr if "#token=" in text)
        assert "already" not in run(*detach).stderr
        assert [each.mode for each in find_servers(home)] == ["detached", "foreground"]
        said = run("deltafin", "serve", "--stop").stderr
        assert "has stopped" in said and f"foreground (pid {here.pid})" in said
        assert [each.pid for each in find_servers(home)] == [here.pid]


@pytest.mark.slow
def test_a_failed_start_gives_its_one_sentence(home, detach):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(*detach, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert re.fullmatch(r"error: The server could not start: Port \d+ is in use.*\n", result.stderr)
    assert "No server runs" in run("deltafin", "serve", "--stop").stderr


def test_a_wrong_flag_or_a_pool_is_refused_before_anything_starts(home, monkeypatch):
    with pytest.raises(InputError, match=r"^--memory"):
        serve.detach(serve.LimitFlags(), {"memory": "much"})
    with pytest.raises(InputError, match=r"^--parked-memory"):
        serve.detach(serve.LimitFlags(parked_memory="much"), {})
    monkeypatch.setenv("MLX_RANK", "0")
    with pytest.raises(InputError, match="cannot detach"):
        serve.detach(serve.LimitFlags(), {})
    assert not home.root.exists()


def test_each_lan_address_is_printed_with_the_token_unless_others_read_along(home, monkeypatch):
    def printed(*interfaces, is_exposed=False):
        lines = []
        monkeypatch.setattr(lan, "_interfaces", lambda: interfaces)
        monkeypatch.setattr(serve, "others_can_read", lambda _: is_exposed)
        serve.announce(home, Serving("granite", "0.0.0.0", 80, True, "SECRET"), lines.append)
        return [line.strip() for line in lines]

    assert printed(lan.Interface("wg0", "10.8.0.2"), lan.Interface("en0", "192.168.1.5")) == [
        "Serving granite at http://192.168.1.5:80/v1, with the API key.",
        "Open the page at http://192.168.1.5:80/#token=SECRET",
        "or http://10.8.0.2:80/#token=SECRET",
    ]
    assert "no LAN address" in printed()[-1]
    assert "SECRET" not in str(printed(is_exposed=True))


def test_a_public_file_and_the_journal_count_as_read_by_others(monkeypatch):
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        assert not exposure.others_can_read(file.fileno())
        os.fchmod(file.fileno(), 0o644)
        assert exposure.others_can_read(file.fileno())
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        with tempfile.NamedTemporaryFile(dir=private) as file:
            os.fchmod(file.fileno(), 0o644)
            assert not exposure.others_can_read(file.fileno())
        with socket.socket(socket.AF_UNIX) as journal, socket.socket(socket.AF_UNIX) as stream:
            journal.bind(f"{private}/stdout")
            journal.listen()
            stream.connect(f"{private}/stdout")
            assert not exposure.others_can_read(stream.fileno())
            monkeypatch.setattr(exposure, "JOURNAL", private)
            assert exposure.others_can_read(stream.fileno())
