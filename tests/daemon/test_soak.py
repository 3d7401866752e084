"""Eight clients in too small a cache, killed and stopped at random, amid malformed messages."""

import random
import time

import msgpack
import numpy as np
import psutil
import pytest

from deltafin.client import ExpertStore
from deltafin.client.control.launch import ask_daemon, start_daemon
from deltafin.daemon import protocol
from deltafin.daemon.protocol.leases import Step
from deltafin.daemon.protocol.routes import Flush, Record, Routed
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_k3
from support.running import slots, wait_until
from support.walker import Walker

CLIENTS, SLOTS = 8, 30
ODD = [None, -1, 0, 7, 1 << 40, 1 << 63, 0.5, "", "x", b"\xff", [], [[]], [1 << 40], {}, True]
MESSAGES = [
    protocol.Ask(used=[40], release=[41], unmapped=[0], hurry=[42]),
    protocol.Ask(want=[protocol.Want(1, protocol.Urgency.SOON, [40, 41])]),
    protocol.Ask(steps=[Step(1, [[0, 1]], [[2, 3]])]),
    protocol.Reserve(1, state=1, growth=1),
    Record([Routed([1], 2, bytes(4), bytes(8), 1, [0], [0], [0])]),
    Flush(),
    protocol.Status(),
]


def _damaged(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _damaged(value[key], rng)
        return value
    return rng.choice(ODD)


def _send_nonsense(folder, rng):
    """From a client that has a model open, so that what still parses reaches the handlers."""
    with ExpertStore.connect(folder) as store, store._store._lock:
        link = store._store._link
        for _ in range(40):
            data = protocol.encode(link.address.epoch, rng.choice(MESSAGES))
            version, epoch, body = msgpack.unpackb(data)
            frames = [
                [msgpack.packb([version, epoch, _damaged(body, rng)])],
                [data[: rng.randrange(len(data))]],
                [rng.randbytes(rng.randrange(64))],
                [data, data],
            ]
            link._socket.send_multipart(*rng.choices(frames, [12, 1, 1, 1]))
        link._socket.send(msgpack.packb([-1, "", None]))
        # Its refusal comes after the others, so all have been handled.
        answer = b""
        while b"protocols (-1" not in answer:
            assert link._socket.poll(30_000), "The daemon hangs."
            answer = link._socket.recv()


def _pin_the_spine(folder):
    """Packing it starts a second, fixed set of readers, as a damaged message may at any time."""
    with ExpertStore.connect(folder) as store:
        client = store._store
        client.reserve(1)
        for leases in client.arrivals(client.catalog.of_kind(Kind.MATRIX).tolist()):
            assert leases


def _sample(daemon):
    """The least of several looks, since a read that is under way has a file open."""
    looks = [(daemon.memory_info().rss, daemon.num_fds(), daemon.num_threads()) for _ in range(50)]
    return np.min(looks, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [8, pytest.param(400, marks=pytest.mark.stress)])
@pytest.mark.timeout(1200)
def test_there_is_no_hang_no_wrong_byte_and_no_growth(home, tmp_path, turns):
    # More experts than the cache holds, also with the narrow slots of 16 KiB pages.
    tiny_k3 = make_k3(tmp_path / "k3", num_experts=24)
    rng, budget = random.Random(turns), slots(tiny_k3, SLOTS)
    address, _ = start_daemon(home, budget, on_demand=False)
    daemon, walkers, samples = psutil.Process(address.pid), [], []
    try:
        walkers += [Walker(tiny_k3, home, seed) for seed in range(CLIENTS)]
        _pin_the_spine(tiny_k3)
        for turn in range(turns):
            place = rng.randrange(CLIENTS)
            time.sleep(rng.uniform(0, 0.01))
            if rng.random() < 0.5:
                walkers.pop(place).kill()
                walkers.append(Walker(tiny_k3, home, CLIENTS + turn))
            else:
                walkers[place].toggle()
            ask_daemon(home)  # It buries the dead, whose reserves would count.
            _send_nonsense(tiny_k3, rng)
            for walker, rounds in [(walker, walker.rounds.value) for walker in walkers]:
                wait_until(lambda: walker.has_passed(rounds))  # noqa: B023
            report = ask_daemon(home)
            assert report.memory_used <= budget
            assert report.leases <= CLIENTS * SLOTS
            samples.append(_sample(daemon))
        # In a few turns with all of them at work, no slot may be free for a guess.
        while walkers:
            walkers.pop().kill()
        ask_daemon(home)
        walkers.append(Walker(tiny_k3, home, CLIENTS + turns))
        wait_until(lambda: ask_daemon(home).models[0].guesses_read)
    finally:
        for walker in walkers:
            walker.kill()
    early, late = np.max(samples[: turns // 2], axis=0), np.min(samples[-turns // 4 :], axis=0)
    assert (late - early <= [4_000_000, 2, 2]).all(), (early, late)
    wait_until(lambda: not ask_daemon(home).reads)
    report = ask_daemon(home)
    assert (report.pid, report.clients, report.leases) == (address.pid, 0, 0)
    assert list(home.clients.iterdir()) == []
    assert "Traceback" not in home.log.read_text()
