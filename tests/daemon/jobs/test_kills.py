"""SIGKILL at seeded moments of a conversion, and of a move between drives."""

import os
import random
import shutil
import signal
import time

import pytest

from deltafin.client.control.launch import start_daemon, stop_daemon
from deltafin.client.control.link import DaemonLink
from deltafin.daemon.protocol import Remove, Setup, Verify, find_daemon
from deltafin.daemon.protocol.jobs import ChangeDrives, Import
from support.running import wait_until
from support.store import REPO, unit_files
from support.upstream import write_upstream

KILLS = pytest.mark.parametrize("kills", [2, pytest.param(100, marks=pytest.mark.stress)])
pytestmark = pytest.mark.timeout(900)


def kill_during(store, request, count_left, rng) -> bool:
    """Kills the daemon after a random part of its work. Says whether work was left."""
    store.opener, goal = None, rng.randrange(count_left())
    address, _ = start_daemon(store.home, None, on_demand=False)
    with DaemonLink(store.home, address, print) as link:
        link.send(request)
        deadline = time.monotonic() + 60
        while count_left() > goal:
            link.poll()
            assert time.monotonic() < deadline
        os.kill(address.pid, signal.SIGKILL)
    wait_until(lambda: not find_daemon(store.home))
    stop_daemon(store.home)
    store.restart()
    return count_left() > 0


@KILLS
@pytest.mark.slow
def test_a_killed_conversion_loses_nothing_and_resumes(store, hub, tiny_k3, volume, kills):
    rng, root, cut_short = random.Random(kills), volume / "deltafin", 0
    legacy = write_upstream(tiny_k3, volume / "legacy", lambda layer, expert: "npz")
    request = Import(store.request, str(root), "upstream", convert=True)

    def count_left():
        return sum(name.endswith(".npz") for name in os.listdir(root / "k3-experts"))  # noqa: PTH208

    for _ in range(kills):
        shutil.copytree(legacy, root)
        cut_short += kill_during(store, request, count_left, rng)
        assert set(store.read()) == {"drive"}
        store.import_(root, REPO, convert=True)
        assert {path.suffix for path in (root / "k3-experts").iterdir()} == {".bin"}
        assert (store.run(Verify).problems, unit_files(store.home.drive)) == ([], {})
        store.run(Remove)
        shutil.rmtree(root)
    assert cut_short >= kills // 2


@KILLS
@pytest.mark.slow
def test_a_killed_move_never_drops_the_last_copy_and_resumes(store, hub, volume, kills):
    rng, cut_short = random.Random(kills), 0
    store.run(Setup, drives=[str(volume)])
    everything = {*unit_files(store.home.drive), *unit_files(volume)}
    hub.stop()
    for turn in range(kills):
        path, root = (volume, volume) if turn % 2 else (store.home.root, store.home.drive)

        def count_left(root=root):
            return sum(name.endswith(".unit") for _, _, names in os.walk(root) for name in names)

        cut_short += kill_during(store, ChangeDrives("remove", str(path)), count_left, rng)
        assert set(store.read()) == {"drive"}
        if store.opener.drives.find(path):
            store.drives("remove", path)
        assert count_left() == 0
        store.drives("add", path)
        assert {*unit_files(store.home.drive), *unit_files(volume)} == everything
        assert store.run(Verify).problems == list(volume.parents[1].rglob("*.unit.*")) == []
    assert cut_short >= kills // 2
