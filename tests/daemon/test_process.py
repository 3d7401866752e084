"""The daemon as a real process: starting, stopping, privacy, and requests that make no sense."""

import contextlib
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq

from deltafin.client import DeltafinError, ExpertStore, load
from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from deltafin.daemon import protocol
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.home import Home
from deltafin.tiers.memory import shared_memory
from support.running import command, run, run_json, started, wait_until


def _mappings(store):
    return [mapped.mapping for mapped in store._store._leases._segments.values()]


def _exists(mapping):
    with contextlib.suppress(FileNotFoundError):
        return bool(shared_memory.attach(mapping.address, mapping.name, mapping.size))
    return False


def _daemon_after(patch):
    start = "from deltafin.cli.deltafind import main; main()"
    program = f"{textwrap.dedent(patch)}\n{start}"
    return started([sys.executable, "-c", program, "start", "--quiet"], stdout=subprocess.PIPE)


@pytest.mark.slow
def test_start_status_and_stop(home):
    assert run_json("deltafind", "status")["daemon"] is None
    assert not home.root.exists()
    assert run("deltafind", "start", "--detach", "--memory", "50MB").returncode == 0
    daemon = run_json("deltafind", "status")["daemon"]
    assert daemon["memory_setting"] == 50_000_000

    again = run("deltafind", "start", "--detach", "--memory", "60MB")
    assert "--memory 50 MB, which holds in place of 60 MB" in again.stderr
    foreground = run("deltafind", "start")
    assert foreground.returncode == 1
    assert f"already running (pid {daemon['pid']})" in foreground.stderr

    assert f"(pid {daemon['pid']}) has stopped" in run("deltafind", "stop").stderr
    assert "not running" in run("deltafind", "stop").stderr
    assert home.log.read_text().endswith("Stopped\n")


def test_the_daemons_own_variables_hold_for_its_clients_or_are_warned_of(home, tiny_k3, tmp_path):
    trace = tmp_path / "trace.jsonl"
    environment = os.environ | {"K3_TRACE": "sync", "K3_TRACE_PATH": str(trace)}
    with started(command("deltafind", "start", "--quiet"), env=environment):
        wait_until(lambda: find_daemon(home))
        with load(tiny_k3) as model:
            model.complete("Hi", max_new=2).finish()
        wait_until(lambda: trace.exists() and trace.read_bytes())
        said = run("deltafind", "start", "--detach", env=environment).stderr
        assert "ignores the variables for trace, trace_path" in said
        stop_daemon(home)


def test_the_daemons_path_serves_a_clients_trace_and_its_off_is_warned_of(home, tiny_k3, tmp_path):
    home.prepare()
    home.config.write_text('trace = "buffered"')
    trace = tmp_path / "trace.jsonl"
    environment = os.environ | {"K3_TRACE": "off", "K3_TRACE_PATH": str(trace)}
    start = command("deltafind", "start", "--quiet")
    with started(start, env=environment, stderr=subprocess.PIPE) as daemon:
        wait_until(lambda: find_daemon(home))
        with load(tiny_k3) as model:
            model.complete("Hi", max_new=2).finish()
        stop_daemon(home)
        assert trace.read_bytes() and b"clients still follow" in daemon.stderr.read()


def test_a_reserve_beyond_the_machine_is_refused_by_a_daemon_with_automatic_memory(home, tiny_k3):
    with ExpertStore.connect(tiny_k3) as store:
        pid = ask_daemon(home).pid
        with pytest.raises(DeltafinError, match="this machine has"):
            store._store.reserve(1 << 62)
        assert len(list(store.stream(store.layers[0], [1]))) == 1
        assert ask_daemon(home).pid == pid


@pytest.mark.slow
def test_many_starts_at_once_leave_one_daemon(home):
    starts = [subprocess.Popen(command("deltafind", "start", "--detach")) for _ in range(4)]
    assert [start.wait(60) for start in starts] == [0] * 4
    assert ask_daemon(home).pid == find_daemon(home).pid
    assert home.log.read_text().count("Started") == 1
    stop_daemon(home)
    assert find_daemon(home) is None


def test_home_socket_and_segments_are_private(home, tiny_k3):
    home.root.mkdir(mode=0o755)
    with ExpertStore.connect(tiny_k3) as store, store.experts(1, [0]):
        # The socket lies elsewhere if the home's path is long.
        paths = [home.root, *home.root.rglob("*"), Path(find_daemon(home).socket)]
        assert any(path.is_socket() for path in paths)
        assert [path for path in paths if path.stat().st_mode & 0o077] == []
        (mapping,) = _mappings(store)
        descriptor = shared_memory._posixshmem.shm_open(mapping.name, os.O_RDONLY)
        assert os.fstat(descriptor).st_mode & 0o077 == 0
        os.close(descriptor)


def test_a_folder_with_other_uses_keeps_its_mode(tmp_path):
    (tmp_path / "holiday.jpg").touch()
    tmp_path.chmod(0o755)
    Home(tmp_path).prepare()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert stat.S_IMODE(Home(tmp_path).run.stat().st_mode) == 0o700


def test_a_home_too_long_for_a_socket_path_works(home, tiny_k3):
    deep = Home(home.root / ("dossier très long " * 8))
    try:
        with ExpertStore.connect(tiny_k3, home=deep.root) as store, store.experts(1, [0]) as got:
            assert list(got) == [0]
    finally:
        stop_daemon(deep)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_segments_go_at_a_stop_or_else_at_the_next_start(home, tiny_k3, number):
    with ExpertStore.connect(tiny_k3) as store, store.experts(1, [0]):
        (mapping,) = _mappings(store)
    os.kill(find_daemon(home).pid, number)
    wait_until(lambda: not find_daemon(home))
    assert _exists(mapping) == (number == signal.SIGKILL)
    start_daemon(home, None, on_demand=False)
    assert not _exists(mapping)


@pytest.mark.slow
def test_a_daemon_on_demand_leaves_when_it_has_no_clients(home, tiny_k3):
    # It stays while it listens, so the client comes in time however slow it is.
    flags = "--quiet", "--exit-after", 0.1, "--listen", "tcp://127.0.0.1:0"
    with started(command("deltafind", "start", *flags)) as daemon:
        wait_until(lambda: find_daemon(home))
        with ExpertStore.connect(tiny_k3):
            assert run("deltafind", "start", "--detach", "--listen", "off").returncode == 0
            with pytest.raises(subprocess.TimeoutExpired):
                daemon.wait(1)
        assert daemon.wait(30) == 0


def test_a_daemon_whose_home_is_removed_leaves(home):
    with started(command("deltafind", "start", "--quiet")) as daemon:
        wait_until(lambda: find_daemon(home))
        shutil.rmtree(home.root)
        assert daemon.wait(30) == 0
    assert not home.root.exists()


def test_a_daemon_has_made_its_files_and_logged_its_start_before_it_can_be_found(home):
    pause_once_found = """
        import os, signal
        from deltafin.daemon import process
        write = process._publish
        process._publish = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGSTOP))
    """
    with _daemon_after(pause_once_found) as daemon:
        wait_until(lambda: psutil.Process(daemon.pid).status() == psutil.STATUS_STOPPED)
        paths = set(home.root.rglob("*"))
        assert find_daemon(home) and home.traces in paths and "Started" in home.log.read_text()
        daemon.send_signal(signal.SIGCONT)
        assert ask_daemon(home) and stop_daemon(home)
    assert set(home.root.rglob("*")) <= paths


def test_a_reply_that_cannot_be_encoded_is_a_refusal_and_the_daemon_goes_on(home):
    spoil_the_first_report = """
        from deltafin.daemon import loop, protocol
        report, bad = loop.Daemon._report, [protocol.Progress("", 1 << 70, 0)]
        loop.Daemon._report = lambda daemon: bad.pop() if bad else report(daemon)
    """
    with _daemon_after(spoil_the_first_report):
        wait_until(lambda: find_daemon(home))
        with pytest.raises(DeltafinError, match="The daemon failed"):
            ask_daemon(home)
        assert ask_daemon(home)


def test_the_last_records_of_a_trace_do_not_bring_a_removed_home_back(home, tiny_k3):
    buffer_until_the_end = """
        from deltafin.warmer.traces import writer
        writer.BUFFERED_S, write = 3600, writer.TraceWriter.write
        writer.TraceWriter.write = lambda *a, **k: (write(*a, **k), print(flush=True))
    """
    with _daemon_after(buffer_until_the_end) as daemon:
        wait_until(lambda: find_daemon(home))
        with load(tiny_k3, trace="buffered", saved_state="off") as model:
            model.complete("Hi", max_new=2).finish()
            assert daemon.stdout.readline()
            home.root.rename(home.root.with_name("trash"))
            assert daemon.wait(30) == 0
    assert not home.root.exists()


def test_a_traces_own_path_may_name_folders_that_are_not_there_yet(home, tiny_k3, tmp_path):
    path = tmp_path / "runs/first/trace.jsonl"
    with load(tiny_k3, trace="buffered", trace_path=path) as model:
        model.complete("Hi", max_new=2).finish()
    assert wait_until(lambda: path.exists() and path.read_bytes())


@pytest.mark.parametrize("is_repo", [False, True])
def test_opening_a_model_does_not_bring_a_removed_home_back(home, hub, tiny_k3, is_repo):
    hub.publish("test/k3", tiny_k3)
    home.prepare()
    opener, request = Opener(home), protocol.Open("test/k3" if is_repo else str(tiny_k3), hub.url)
    shutil.rmtree(home.root)
    with pytest.raises(DeltafinError, match="Cannot use the folder"):
        opener.open(request, lambda done, total: None, "use")
    assert not home.root.exists()


@pytest.mark.slow
def test_a_stopped_daemon_is_reported_and_can_be_ended(home):
    address, _ = start_daemon(home, None, on_demand=False)
    psutil.Process(address.pid).suspend()
    status = run("deltafin", "status")
    assert "does not answer" in status.stdout
    assert stop_daemon(home) == address.pid


@pytest.fixture
def wire(home):
    address, _ = start_daemon(home, None, on_demand=False)
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RCVTIMEO, 30_000)
        socket.connect(f"ipc://{address.socket}")

        def exchange(*frames):
            socket.send_multipart(frames)
            return protocol.decode_reply(socket.recv())[1]

        yield exchange, address.epoch


def test_another_version_or_epoch_is_told_so(wire):
    exchange, epoch = wire
    refusal = exchange(msgpack.packb([99, epoch, {"type": "status"}]))
    assert "different protocols (99 and 1)" in refusal.message
    assert exchange(protocol.encode("earlier", protocol.Ask(release=[0]))) == protocol.Unknown()


def test_nonsense_on_the_socket_is_refused_and_harms_nothing(wire):
    exchange, epoch = wire
    rng = random.Random(0)
    bodies = [
        None,
        {"type": "dance"},
        {"type": "ask", "want": [[1, 7, [0]]]},
        {"type": "reserve", "slots": -1},
        {"type": "open", "model": "a/b", "endpoint": ""},
    ]
    for body in bodies:
        assert isinstance(exchange(msgpack.packb([1, epoch, body])), protocol.Refused)
    for _ in range(300):
        frames = [rng.randbytes(rng.randrange(12)) for _ in range(rng.randint(1, 2))]
        assert isinstance(exchange(*frames), protocol.Refused)
    assert exchange(protocol.encode(epoch, protocol.Status())).clients == 0
