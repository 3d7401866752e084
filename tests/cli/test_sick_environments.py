"""A full disk, a low limit on open files, a home on exFAT, and logs that nobody takes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import httpx
import pytest

from deltafin.client.control.launch import stop_daemon
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.home import Home
from support.running import command, flip_bit, run, run_json, started, wait_until

REPO = "test/tiny"


def as_root(*arguments):
    if not shutil.which(arguments[0]) or subprocess.run(arguments, capture_output=True).returncode:
        pytest.skip(f"{arguments[0]} needs root on Linux.")


@pytest.fixture
def small_disk(tmp_path, home, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    as_root("mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=400", "tmpfs", disk)
    monkeypatch.setenv("DELTAFIN_HOME", str(disk / "home"))
    yield disk
    stop_daemon(Home(disk / "home"))
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, with_inodes=False):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", 0) as file:
        while file.write(bytes(4096)):
            pass
    with contextlib.suppress(OSError):
        for number in range(1000 * with_inodes):
            (disk / str(number)).touch()


@pytest.mark.slow
@pytest.mark.linux
def test_on_a_full_disk_a_model_answers_and_can_be_removed(small_disk, hub, tiny_granite):
    hub.publish(REPO, tiny_granite)
    right = run_json("deltafin", "chat", "A secret", "--model", REPO, "--max-new", 3)
    assert run("deltafin", "setup", REPO, "--full").returncode == 0
    home = Home(small_disk / "home")
    stop_daemon(home)
    fill(small_disk)
    assert run_json("deltafin", "chat", "A secret", "--max-new", 3)["text"] == right["text"]

    (source := small_disk.parent / "in.jsonl").write_text('{"prompt": "Hi", "max_new": 1}')
    fill(small_disk)
    failed = run("deltafin", "batch", source, small_disk / "out.jsonl")
    assert failed.returncode == 1
    assert re.search(rf"Cannot write {small_disk}/out\.jsonl\S* \(No space left", failed.stderr)

    stop_daemon(home)
    fill(small_disk, with_inodes=True)
    removed = run("deltafin", "remove", REPO, "--yes")
    assert removed.returncode == 0, removed.stderr
    files = [path for path in home.root.rglob("*") if path.is_file()]
    assert not [path for path in files if path.suffix == ".unit" or b"secret" in path.read_bytes()]


@pytest.mark.linux
@pytest.mark.slow
def test_a_home_on_exfat_is_refused_with_the_way_out(tmp_path, home, monkeypatch, tiny_granite):
    with (image := tmp_path / "image").open("wb") as file:
        file.truncate(16 << 20)
    as_root("mkfs.exfat", image)
    # A short path, or the daemon's socket would lie elsewhere.
    with tempfile.TemporaryDirectory() as disk:
        as_root("mount", "-t", "exfat-fuse", "-o", "loop", image, disk)
        try:
            monkeypatch.setenv("DELTAFIN_HOME", f"{disk}/home")
            result = run("deltafin", "complete", "Hi", "--model", tiny_granite)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
    assert result.returncode == 1
    assert re.search("not exFAT.*DELTAFIN_HOME.*drives add", result.stderr)


LOW_LIMIT = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
if os.geteuid() == 0 and sys.platform == "linux":  # Root could raise it again.
    import ctypes
    ctypes.CDLL(None).prctl(24, 24)  # PR_CAPBSET_DROP, CAP_SYS_RESOURCE
os.execv(sys.argv[1], sys.argv[1:])
"""
LIBRARY = """
import sys
from deltafin.client import load
with load(sys.argv[1]) as model:
    model.complete("Hi", max_new=1).finish()
from mlx_lm import generate
assert callable(generate)
"""


@pytest.mark.slow
def test_a_low_limit_on_open_files_stops_neither_the_commands_nor_the_library(home, tiny_granite):
    def limited(*arguments):
        line = [sys.executable, "-c", LOW_LIMIT, *arguments]
        return subprocess.run(line, capture_output=True, text=True)

    assert "ValueError" in limited(sys.executable, "-c", "import mlx_lm").stderr
    for arguments in (
        command("deltafin", "complete", "Hi", "--max-new", 1, "--model", tiny_granite),
        [sys.executable, "-c", LIBRARY, tiny_granite],
    ):
        assert (result := limited(*arguments)).returncode == 0, result.stderr


@pytest.mark.linux
@pytest.mark.parametrize("line", ["status", "drives list", "drives list --json", "verify"])
def test_a_command_whose_output_is_not_written_fails_and_says_so(line, home, hub, tiny_granite):
    if line == "verify":
        assert run("deltafin", "setup", tiny_granite).returncode == 0
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = run(
            "deltafin", *line.split(), capture_output=False, stdout=full, stderr=subprocess.PIPE
        )
    assert result.returncode == 1
    assert result.stderr.startswith("error: Cannot use standard output (No space left on device)")


def test_the_daemon_writes_its_address_again_when_it_is_damaged(home):
    assert run("deltafind", "start", "--detach").returncode == 0
    address = find_daemon(home)
    flip_bit(home.address, home.address.read_bytes().index(b"%d" % address.pid))
    assert wait_until(lambda: find_daemon(home)) == address


@contextlib.contextmanager
def server_with_log(model):
    """Gives the process, whose standard error is a pipe, and a client of it."""
    line = command("deltafin", "serve", "--model", model, "--port", 0)
    with started(line, stderr=subprocess.PIPE, text=True) as server:
        url = next(filter(None, (re.search(r"http://[\d.:]+", text) for text in server.stderr)))[0]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield server, http


def is_answered(http, field="unheard_of"):
    """A field without effect makes the server write to its log."""
    body = {"prompt": "Hi", "max_tokens": 2, field: 1}
    return bool(http.post("/v1/completions", json=body).raise_for_status().json()["choices"])


@pytest.mark.slow
def test_the_server_answers_when_its_logs_reader_has_gone(home, tiny_granite):
    with server_with_log(tiny_granite) as (server, http):
        server.stderr.close()
        assert is_answered(http, "one") and is_answered(http, "two")
        server.terminate()
        assert server.wait(60) == 0


@pytest.mark.slow
@pytest.mark.linux
def test_the_server_answers_when_its_logs_reader_has_stopped_reading(home, tiny_granite):
    with server_with_log(tiny_granite) as (server, http):
        pipe = os.open(f"/proc/{server.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError), open(pipe, "wb", 0) as file:  # noqa: PTH123
            while file.write(bytes(4096)):
                pass
        assert is_answered(http, "one") and is_answered(http, "two")


@pytest.mark.slow
@pytest.mark.linux
def test_a_command_works_when_its_logs_disk_is_full(home, tiny_granite):
    line = "complete", "Hi", "--max-new", 2, "--model", tiny_granite, "--json"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = run("deltafin", *line, capture_output=False, stdout=subprocess.PIPE, stderr=full)
    assert (result.returncode, len(json.loads(result.stdout)["output_ids"])) == (0, 2)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, pytest.param(60, marks=pytest.mark.stress)])
def test_the_server_ends_cleanly_on_sigterm(runs, home, tiny_granite):
    for _ in range(runs):
        with server_with_log(tiny_granite) as (server, http):
            assert is_answered(http)
            server.send_signal(signal.SIGTERM)
            assert "terminate called" not in server.stderr.read()
            assert server.wait(60) == 0
