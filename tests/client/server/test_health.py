"""When the server cannot answer, `/health` fails, and silent clients do not hold connections."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client.decoding import token_picker
from deltafin.client.server import health
from deltafin.client.server.limits import Limits
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.errors import StoreError
from support.running import wait_until
from support.serving import TEXT, serving


@pytest.mark.slow
def test_health_fails_while_no_token_can_be_made_and_recovers_without_a_request(
    tiny_granite, server_home, monkeypatch
):
    def gone(*_):
        raise StoreError("The drive is gone.")

    with serving(tiny_granite, server_home) as server:
        with monkeypatch.context() as patch:
            patch.setattr(token_picker, "sample", gone)
            assert "The drive is gone" in server.post(TEXT, prompt="Hi", stream=True).text
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.health()["error"]["message"] == "The drive is gone."
        wait_until(lambda: server.health().get("status") == "ok")


@pytest.mark.slow
def test_health_fails_while_requests_wait_for_a_daemon_that_hangs(tiny_granite, home, monkeypatch):
    monkeypatch.setattr(health, "WAIT_S", 0.3)
    with serving(tiny_granite, home) as server, ThreadPoolExecutor() as pool:
        os.kill(pid := find_daemon(home).pid, signal.SIGSTOP)
        try:
            answer = pool.submit(server.ask, TEXT, prompt="Hi", max_tokens=2)
            wait_until(lambda: "does not answer" in str(server.health()))
        finally:
            os.kill(pid, signal.SIGCONT)
        assert answer.result()["choices"] and server.health()["status"] == "ok"


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)


def rest_of(link):
    """What comes until the server hangs up."""
    with link, contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: link.recv(4096), b""))
    return b""


@pytest.mark.slow
def test_a_connection_that_sends_no_whole_request_is_closed(tiny_granite, server_home):
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serving(tiny_granite, server_home, Limits(silent_s=0.5)) as server:
        mute, halfway, kept = (connect(server) for _ in range(3))
        halfway.sendall(whole[:20])
        kept.sendall(whole)
        assert kept.recv(4096).startswith(b"HTTP/1.1 200")
        kept.sendall(whole[:20])
        assert rest_of(mute) == rest_of(halfway) == b""
        assert b"HTTP" not in rest_of(kept)


@pytest.mark.slow
def test_a_request_that_waits_for_its_answer_is_not_silent(tiny_granite, server_home):
    limits = Limits(silent_s=0.1, keep_alive_s=60)
    with serving(tiny_granite, server_home, limits) as server, ThreadPoolExecutor() as pool:
        with server.held():
            answer = pool.submit(server.ask, TEXT, prompt="Hi", max_tokens=2)
            wait_until(lambda: server.tracker._attended)
            assert rest_of(connect(server)) == b""
        assert answer.result()["choices"]
