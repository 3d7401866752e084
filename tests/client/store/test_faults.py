"""Daemons that die and clients that stop, in the middle of an answer."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.control.launch import ask_daemon, start_daemon
from deltafin.daemon.protocol import find_daemon
from support.checkpoints import make_k3
from support.running import Notes, command, slots, started, wait_until
from support.stock import stock_greedy

PROMPT = "The drive"
TESTS = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def expected(tiny_k3):
    ids, _ = stock_greedy(tiny_k3, list(PROMPT.encode()), 60)
    assert len(ids) == 60
    return ids


def _churner(folder, seed):
    arguments = [sys.executable, "-m", "support.churner", str(folder), str(seed)]
    return started(arguments, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": TESTS})


def _rounds(churner, count):
    """Waits for rounds that begin from now on."""
    os.set_blocking(churner.stdout.fileno(), False)
    churner.stdout.read()
    os.set_blocking(churner.stdout.fileno(), True)
    assert all(churner.stdout.readline() for _ in range(count)), "It died of a wrong byte."


@pytest.mark.parametrize("kills", [4, pytest.param(150, marks=pytest.mark.stress)])
@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_killing_the_daemon_at_any_moment_changes_no_token(home, tiny_k3, expected, kills):
    rng, notes, prompt = random.Random(kills), Notes(), list(PROMPT.encode())
    with load(tiny_k3, memory=slots(tiny_k3, 12), observer=notes) as model:
        for _ in range(kills):
            pid = ask_daemon(home).pid
            killer = threading.Timer(rng.uniform(0, 0.1), os.kill, [pid, signal.SIGKILL])
            reply = model.complete(prompt, max_new=24)
            next(reply)
            killer.start()
            while killer.is_alive() and len(reply.output_ids) < 20:
                next(reply)
            killer.join()
            assert reply.finish().output_ids == expected[:24]
            report = ask_daemon(home)
            assert report.pid != pid
            assert report.memory_setting == slots(tiny_k3, 12)
    assert "The daemon stopped, so another one takes over." in notes.warned


@pytest.mark.parametrize("count", [6, 100])
@pytest.mark.parametrize("stops", [3, pytest.param(40, marks=pytest.mark.stress)])
@pytest.mark.slow
def test_a_stopped_client_blocks_nobody_and_resumes_right(home, tiny_k3, stops, count, tmp_path):
    rng, other_model = random.Random(stops), make_k3(tmp_path / "other", seed=5)
    max_new = 90 + 10 * stops
    with load(tiny_k3, memory=slots(tiny_k3, count)) as model:
        text = model.complete(PROMPT, max_new=max_new).finish().text
    arguments = command("deltafin", "complete", PROMPT, "--model", tiny_k3, "--max-new", max_new)
    with started(arguments, stdout=subprocess.PIPE) as client, contextlib.ExitStack() as stack:
        printed, churners = client.stdout.read(1), []
        for _ in range(stops):
            time.sleep(rng.uniform(0, 0.03))
            client.send_signal(signal.SIGSTOP)
            assert client.poll() is None
            # They join while it is stopped, and one needs memory for another model.
            churners = churners or [
                stack.enter_context(_churner(folder, 1)) for folder in (tiny_k3, other_model)
            ]
            for churner in churners:
                _rounds(churner, 20)
            client.send_signal(signal.SIGCONT)
        stack.close()
        assert (printed + client.stdout.read()).decode() == text.removesuffix("\n") + "\n"
    wait_until(lambda: ask_daemon(home).memory_used <= slots(tiny_k3, count))


@pytest.mark.parametrize("turns", [6, pytest.param(200, marks=pytest.mark.stress)])
@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_killed_clients_leave_no_lease_or_descriptor_behind(home, tiny_k3, turns):
    address, _ = start_daemon(home, slots(tiny_k3, 8), on_demand=False)
    daemon = psutil.Process(address.pid)
    with _churner(tiny_k3, 0) as survivor:
        _rounds(survivor, 20)
        descriptors = daemon.num_fds()
        for turn in range(turns):
            with _churner(tiny_k3, turn) as victim:
                _rounds(victim, 3)
            _rounds(survivor, 3)
        # Reads under way and further segments hold a few.
        wait_until(lambda: daemon.num_fds() <= descriptors + 4)
    report = ask_daemon(home)
    assert (report.pid, report.clients, report.leases) == (address.pid, 0, 0)
    assert list(home.clients.iterdir()) == []


@pytest.mark.slow
def test_a_lost_network_is_a_sentence_and_the_model_goes_on_after(home, hub, tiny_k3, expected):
    hub.publish("test/k3", tiny_k3)
    with load("test/k3") as model:
        hub.fail_next("500", 10_000)
        reply = model.complete(PROMPT, max_new=5)
        for _ in range(2):
            with pytest.raises(DeltafinError, match="not on the drive, and test/k3 cannot be down"):
                reply.finish()
        hub._faults.clear()
        assert model.complete(list(PROMPT.encode()), max_new=5).finish().output_ids == expected[:5]


@pytest.mark.slow
def test_an_interrupt_at_any_moment_leaves_the_model_usable(home, tiny_k3, expected):
    rng, prompt = random.Random(0), list(PROMPT.encode())
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with load(tiny_k3, memory=slots(tiny_k3, 12)) as model:
            for _ in range(25):
                reply = model.complete(prompt, max_new=None)
                timer = threading.Timer(
                    rng.uniform(0, 0.08), os.kill, [os.getpid(), signal.SIGUSR1]
                )
                with pytest.raises(KeyboardInterrupt):
                    timer.start()
                    reply.finish()
                reply.close()
                assert reply.finish_reason == "interrupt"
                assert reply.output_ids[:60] == expected[: len(reply.output_ids)]
                assert model.complete(prompt, max_new=3).finish().output_ids == expected[:3]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ask_daemon(home).leases == 0
    assert find_daemon(home)
