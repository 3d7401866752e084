"""The store: `setup` beside curl and the disk, four simulated drives, and K3's dry run."""

import argparse
import json
import mmap
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.k3_shaped import KINDS
from benchmarks.measuring import fresh_home, require_fio, seconds_of, spread
from deltafin.client.control.launch import start_daemon
from deltafin.daemon.protocol import Setup
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives import speed
from deltafin.tiers.drives.unit_files import UnitFiles
from deltafin.tiers.names.origin import ALIASES, REVISIONS, Hub
from deltafin.tiers.remote.hub import HubRepo
from support.hub import LocalHub
from support.hub_files import PublishedFile
from support.real_granite import find_granite
from support.running import run, run_json
from support.store import Store

REPO = "bench/granite"
SPEEDS = (280e6, 200e6, 120e6, 40e6)
"""A twenty-fifth of real drives', so that two cores can checksum their sum."""
LATENCY_S = 1e-4
LINK = 125e6
IN_FLIGHT_S = 0.03


def write_speed(folder: Path, size: int) -> float:
    options = (
        "--rw=write --bs=16M --direct=1 --numjobs=4 --end_fsync=1 --group_reporting --unlink=1"
    )
    line = ["fio", "--name=write", *options.split(), f"--size={size // 4}", f"--directory={folder}"]
    report = json.loads(subprocess.check_output([*line, "--output-format=json"]))
    return report["jobs"][0]["write"]["bw_bytes"]


def setup(hub: LocalHub, granite: Path, rounds: int) -> None:
    size, rates = (
        (granite / "model.safetensors").stat().st_size,
        {"curl": [], "disk": [], "setup": []},
    )
    curl = ["curl", "-sSfLo", "/dev/null", f"{hub.url}/{REPO}/resolve/main/model.safetensors"]
    for _ in range(rounds):
        with fresh_home() as home:
            rates["curl"].append(size / seconds_of(lambda: subprocess.run(curl, check=True)))
            rates["disk"].append(write_speed(home.root, size))
            start_daemon(home, None, on_demand=False)
            rates["setup"].append(
                size / seconds_of(lambda: run_json("deltafin", "setup", REPO, "--full"))
            )
    for name, values in rates.items():
        print(f"{name}: {spread([value / 1e6 for value in values], 0)} MB/s")
    shares = [100 * s / min(c, d) for c, d, s in zip(*rates.values(), strict=True)]
    print(f"setup on a running daemon, hash included, against the slower: {spread(shares, 0)}%")


class SimulatedDrive:
    """Serves one read after another at a fixed speed."""

    def __init__(self, speed: float):
        self.speed, self._lock, self._free_at = speed, threading.Lock(), 0.0

    def finish_time(self, length: int) -> float:
        with self._lock:
            self._free_at = max(self._free_at, time.perf_counter()) + length / self.speed
            return self._free_at + LATENCY_S


def gigabit():
    """Within this block, every hub of this process shares one simulated link."""
    link, real_read = SimulatedDrive(LINK), PublishedFile.read

    def read(file, start, stop):
        for chunk in real_read(file, start, stop):
            # A link has a few chunks on their way, and does not idle between two.
            time.sleep(max(0, link.finish_time(len(chunk)) - IN_FLIGHT_S - time.perf_counter()))
            yield chunk

    return mock.patch.object(PublishedFile, "read", read)


def setup_on_a_link(hub: LocalHub, granite: Path, rounds: int) -> None:
    with gigabit():
        setup(hub, granite, rounds)


def drives(hub: LocalHub, granite: Path, rounds: int) -> None:
    with fresh_home() as home:
        paths = [home.root, *(home.root / f"drive {number}" for number in (1, 2, 3))]
        simulated = dict(zip(paths, map(SimulatedDrive, SPEEDS), strict=True))
        for path in paths:
            path.mkdir(exist_ok=True)
        store, real_read = Store(home, hub, granite, REPO), UnitFiles.read
        with mock.patch.object(speed, "measure", lambda folder: simulated[folder.parent].speed):
            store.run(Setup, "full", drives=[str(path) for path in paths[1:]])

        def read(unit_files, root, unit, slot, offset, length):
            due = simulated[root.parent].finish_time(length)
            real_read(unit_files, root, unit, slot, offset, length)
            time.sleep(max(0, due - time.perf_counter()))

        model, slots, rng = store.open(), threading.local(), random.Random(0)
        catalog = model.catalog

        def load(unit):
            slots.own = getattr(slots, "own", None) or memoryview(mmap.mmap(-1, model.slot_size))
            assert model.source.load(unit, slots.own, store.request.hub).tier == "drive"

        spine, experts = (catalog.of_kind(kind).tolist() for kind in (Kind.MATRIX, Kind.EXPERT))
        layers = list(catalog.expert_ranges.values())
        cases = {
            "every unit, as a prompt reads them": lambda: [spine + experts],
            "the spine, which has replicas": lambda: [spine * 6],
            "one spine unit at a time, split": lambda: [[unit] for unit in spine * 3],
            "8 random experts at a time": lambda: [rng.sample(units, 8) for units in layers * 2],
            "16 random experts at a time": lambda: [rng.sample(each, 16) for each in layers * 2],
        }

        def together(group):
            """As the daemon reads the experts of one want."""
            if group[0] in experts:
                model.source.balance(group)
            list(pool.map(load, group))

        with (
            mock.patch.object(UnitFiles, "read", read),
            ThreadPoolExecutor(model.source.readers) as pool,
        ):
            for name, make in cases.items():
                shares = []
                for groups in (make() for _ in range(rounds)):
                    seconds = sum(seconds_of(lambda g=g: together(g)) for g in groups)
                    size = sum(model.source.replicas.sizes[group].sum() for group in groups)
                    shares.append(100 * size / seconds / sum(SPEEDS))
                print(f"simulated, {name}: {spread(shares, 0)}% of the drives' sum")


def dry_run(hub: LocalHub, granite: Path, rounds: int) -> None:
    with fresh_home() as home:
        repo = ALIASES["kimi-k3"]
        hub.publish(repo, KINDS["sparse"](home.root / "sparse"), REVISIONS[repo])
        for mode in ("--full", "--stream"):
            started = time.perf_counter()
            plan = run_json("deltafin", "setup", "kimi-k3", "--dry-run", mode)
            print(
                f"{mode}: {plan['bytes_to_fetch']:,} bytes, {time.perf_counter() - started:.1f} s"
            )
        print(run("deltafin", "setup", "kimi-k3", "--dry-run").stdout, end="")


CASES = {"setup": setup, "gigabit": setup_on_a_link, "drives": drives, "dry-run": dry_run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    require_fio(arguments.case or CASES, "setup", "gigabit")
    granite = find_granite(download=True)
    with LocalHub() as hub:
        hub.publish(REPO, granite)
        # The server hashes the file at its first request.
        HubRepo(REPO, "main", Hub(hub.url)).size("model.safetensors")
        os.environ["HF_ENDPOINT"] = hub.url
        for case in arguments.case or CASES:
            CASES[case](hub, granite, arguments.rounds)


if __name__ == "__main__":
    main()
