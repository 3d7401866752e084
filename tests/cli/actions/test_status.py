"""`deltafin status` and the library's `status`, on real homes in good and bad states."""

import contextlib
import dataclasses
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios
import threading

import msgspec
import psutil
import pytest

from deltafin.cli.views.status import describe
from deltafin.client import DeltafinError, ExpertStore, Observer, load
from deltafin.client import status as library_status
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.control.launch import start_daemon, stop_daemon
from deltafin.client.control.store_status import StatusReader
from deltafin.client.diagnostics.doctor import CHECKS, examine
from deltafin.daemon.protocol.jobs import ChangeDrives, Setup
from deltafin.daemon.protocol.status import ListenerReport, RemoteReport
from deltafin.daemon.settings import load_settings
from deltafin.tiers.names.origin import Origin
from support.running import catalog_of, command, run, run_json, started, stored_sizes, wait_until


def _lines(width=100, height=None):
    return [line.text for line in describe(StatusReader().look(), width, height)]


def _words():
    return " ".join(" ".join(_lines(400)).split())


@pytest.mark.slow
def test_each_expert_is_shown_where_it_is_with_the_daemon_running_or_stopped(
    home, hub, tiny_granite
):
    hub.publish("test/tiny", tiny_granite)
    size = int(stored_sizes(catalog_of(tiny_granite))[-1])
    with ExpertStore.connect("test/tiny") as store, store.experts(0, [1, 6]):
        pass
    stop_daemon(home)
    stopped = library_status()
    assert stopped == run_json("deltafin", "status") | {"drives": stopped["drives"]}
    assert stopped["daemon"] is None
    assert stopped["models"][0]["map"] == {"0": ".l....l.", "1": "........", "2": "........"}
    assert list(stopped["models"][0]["bytes_on_drives"].values()) == [2 * size]

    with ExpertStore.connect("test/tiny") as store, store.experts(2, [7]), store.experts(0, [6]):
        running = library_status()
        (model,) = running["models"]
        assert (model["map"]["0"][6], model["map"]["1"], model["map"]["2"]) == (
            "M",
            "........",
            ".......M",
        )
        assert model["bytes_in_memory"] == model["experts_in_memory"] * size
        assert model["expert_uses"]["remote"] == 1
        assert [client["pid"] for client in running["daemon"]["connected"]] == [os.getpid()]
        words = _words()
    assert f"Client pid {os.getpid()}, test/tiny, 2 leases" in words
    assert "3 of 24 experts" in words and "50% remote" in words


def test_hits_and_guesses_are_shown_and_every_screen_is_kept_to(home, tiny_k3):
    with load(tiny_k3) as model:
        model.complete("Hello there", max_new=12).finish()
    (figures,) = library_status()["models"]
    assert figures["expert_uses"]["memory"] and figures["expert_uses"]["drive"]
    assert sum(rank["judged"] for rank in figures["precision"]["traces"])
    words = _words()
    assert "hits experts: " in words and "traces " in words and "in memory" in words
    for width, height in ((40, None), (60, 24), (60, 16), (80, 5), (160, 50)):
        lines = _lines(width, height)
        assert max(map(len, lines)) <= width and len(lines) <= (height or len(lines))


@pytest.mark.slow
def test_a_job_is_shown_with_its_progress(home, hub, tiny_k3):
    hub.publish("test/k3", tiny_k3)
    settings = load_settings()
    request = Setup(open_request(settings, Origin("test/k3")), "full", rate_limit=20_000)

    def set_up():
        with contextlib.suppress(DeltafinError):
            run_job(settings, request, Observer())

    start_daemon(home, None, on_demand=False)
    (thread := threading.Thread(target=set_up)).start()
    try:
        wait_until(lambda: any(job["done"] for job in library_status()["daemon"]["jobs"]))
        words = _words()
        assert "Job setup test/k3, " in words and "0 clients" in words
    finally:
        stop_daemon(home)
        thread.join()


@pytest.mark.slow
def test_an_absent_and_a_hanging_drive_are_named_by_status_and_doctor(home, tmp_path):
    absent, hanging = tmp_path / "absent", tmp_path / "hanging"
    for drive in (absent, hanging):
        drive.mkdir()
        run_job(load_settings(), ChangeDrives("add", str(drive)), Observer())
    assert "/s, holds 0 B" in _words()
    stop_daemon(home)
    (marker,) = hanging.glob("*/drive.json")
    marker.unlink()
    os.mkfifo(marker)
    next(absent.iterdir()).rename(tmp_path / "unplugged")

    # In a process of its own, which must also end while a thread of it hangs.
    shown = run("deltafin", "status", env=os.environ | {"COLUMNS": "160"})
    words = " ".join(shown.stdout.split())
    assert f"The drive {absent} is absent: plug it in." in words
    assert f"The drive {hanging} does not answer: check its cable" in words
    found = examine(next(check for check in CHECKS if check.name == "drives"))
    assert [(f.detail, f.remedy) for f in found if f.state == "failed"] == [
        (f"The drive {absent} is absent.", "Plug it in."),
        (f"The drive {hanging} does not answer.", "Check its cable and power."),
    ]


@pytest.mark.slow
def test_what_an_absent_drive_may_hold_is_not_called_missing(home, hub, tiny_granite, tmp_path):
    hub.publish("test/tiny", tiny_granite)
    (drive := tmp_path / "drive").mkdir()
    run_job(load_settings(), ChangeDrives("add", str(drive)), Observer())
    with ExpertStore.connect("test/tiny") as store:
        list(store.stream(0, range(8)))
    stop_daemon(home)
    assert " missing " in _words() and " unseen " not in _words()
    drive.rename(tmp_path / "unplugged")
    assert " unseen " in _words() and " missing " not in _words()


@pytest.mark.parametrize("verb", ["status", "stop"])
def test_the_daemons_quick_commands_do_without_numpy(home, verb):
    result = run("deltafind", verb, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and "msgspec" in result.stderr and "numpy" not in result.stderr


@pytest.mark.slow
def test_a_daemon_or_a_home_that_hangs_is_named(home):
    address, _ = start_daemon(home, None, on_demand=False)
    psutil.Process(address.pid).suspend()
    daemon = library_status()["daemon"]
    assert daemon["pid"] == address.pid and "does not answer" in daemon["problem"]
    stop_daemon(home)

    os.mkfifo(home.address)
    try:
        with pytest.raises(DeltafinError, match=f"home folder {home.root} does not answer"):
            library_status()
    finally:
        home.address.write_bytes(b"")  # Frees the thread that waits.
        home.address.unlink()


@pytest.mark.slow
def test_watch_follows_the_daemon_and_gives_the_terminal_back(home):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 60, 0, 0))
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return text.encode() in shown

    options = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
    environment = os.environ | {"TERM": "xterm"}
    with started(command("deltafin", "status", "--watch"), env=environment, **options) as watch:
        wait_until(lambda: shows("not running"))
        address, _ = start_daemon(home, None, on_demand=False)
        wait_until(lambda: shows(f"pid {address.pid}"))
        watch.send_signal(signal.SIGINT)
        wait_until(lambda: shows("\x1b[?1049l") and shows("\x1b[?25h"))
        assert (watch.wait(30), watch.stderr.read().strip()) == (130, b"")
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_watch_in_a_pipe_prints_an_object_a_line_and_ends_with_its_reader(home):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command("deltafin", "status", "--watch", "--json"), **pipes) as watch:
        assert [json.loads(watch.stdout.readline())["daemon"] for _ in range(2)] == [None, None]
        watch.stdout.close()
        watch.wait(30)
        assert b"Traceback" not in watch.stderr.read()


def test_a_listener_is_shown_with_its_clients_or_its_problem(home):
    start_daemon(home, None, on_demand=False)
    state = StatusReader().look()

    def shown(listener):
        report = msgspec.structs.replace(state.report, listener=listener)
        return describe(dataclasses.replace(state, report=report), 200)

    client = RemoteReport("laptop", "127.0.0.1", ["test/tiny"], 3, 2_000_000, 1, 0.0)
    lines = shown(ListenerReport("tcp://127.0.0.1:7433", allowed=2, refused=1, clients=[client]))
    assert ("Listener  tcp://127.0.0.1:7433, 2 keys allowed, 1 connection refused", False) in lines
    assert ("Remote    laptop at 127.0.0.1, test/tiny, 2 MB sent, 1 read", False) in lines
    assert ("Listener  It is taken.", True) in shown(ListenerReport("", problem="It is taken."))
