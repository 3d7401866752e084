"""What the benchmarks share: throwaway homes, clocks, memory sampling, fio and reporting."""

import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

from deltafin.client.control.launch import stop_daemon
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.remote.hub import HubRepo
from support.hub import LocalHub
from support.running import command

SAMPLE_S = 0.5
GOLDEN = Path(__file__).resolve().parents[3] / "shared/granite/golden.json"
FIO_READS = "--readonly --rw=randread --bs=16M --direct=1 --time_based"


@contextlib.contextmanager
def fresh_home() -> Iterator[Home]:
    """The home of this process and its children, for the block."""
    with tempfile.TemporaryDirectory(prefix="deltafin-bench-") as folder:
        # A benchmark turns these on where its row says so.
        plain = {"DELTAFIN_DRAFT": "off", "DELTAFIN_SAVED_STATE": "off"}
        home = Home(Path(folder))
        try:
            with mock.patch.dict(os.environ, plain, DELTAFIN_HOME=folder):
                yield home
        finally:
            stop_daemon(home)


def install(folder: Path, repo: str, pack: str = "on") -> float:
    """Into the present home, as `deltafin setup` would from the hub. Gives its seconds."""
    with LocalHub() as hub:
        hub.publish(repo, folder)
        HubRepo(repo, "main", Hub(hub.url)).size("model.safetensors")  # Which has it hashed.
        variables = os.environ | {"HF_ENDPOINT": hub.url, "DELTAFIN_PACK": pack}
        line = command("deltafin", "setup", repo, "--full")
        return seconds_of(
            lambda: subprocess.run(line, env=variables, check=True, capture_output=True)
        )


def in_process(function, *arguments):
    """Calls it in a new process, whose memory and threads are gone afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def seconds_of(action: Callable[[], object]) -> float:
    return timed(action)[0]


def timed(action):
    """The seconds that it takes, and its result."""
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def alternating(sides: Iterable, rounds: int) -> Iterator:
    """A, B, B, A and so on, so that a drift in the machine's speed favours neither."""
    for number in range(rounds):
        yield from list(sides)[:: -1 if number % 2 else 1]


def memory_of(pid: int) -> int:
    """PSS, which counts shared pages once. Where there is none, RSS counts them twice."""
    try:
        info = psutil.Process(pid).memory_full_info()
    except psutil.Error:
        return 0
    return getattr(info, "pss", info.rss)


class Sampler(threading.Thread):
    """Measures some memory again and again, for as long as its block lasts."""

    def __init__(self, measure: Callable[[], int], every_s: float):
        super().__init__(daemon=True)
        self.samples = [0]
        self._measure, self._every_s, self._done = measure, every_s, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(self._every_s):
            self.samples.append(self._measure())


def sample_both(home: Home, pid: int) -> Sampler:
    """The memory of a client and its daemon together, twice a second."""

    def together():
        daemon = find_daemon(home)
        return memory_of(pid) + (memory_of(daemon.pid) if daemon else 0)

    return Sampler(together, SAMPLE_S)


def run_deltafin(home: Home, *arguments) -> dict:
    """The command's JSON, with `peak`, the most memory that it and the daemon held together."""
    line = command("deltafin", *arguments, "--json", "--profile")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen(line, text=True, **pipes) as child,
        sample_both(home, child.pid) as sampler,
    ):
        output, errors = child.communicate()
    if child.returncode:
        raise SystemExit(errors)
    return json.loads(output) | {"peak": max(sampler.samples), "said": errors}


def require_fio(cases: Iterable[str], *needing: str) -> None:
    """Call it first, since a case's inputs take minutes to make."""
    for case in cases:
        if case in needing and not shutil.which("fio"):
            raise SystemExit(f"The case {case} needs fio: install it, or name the other cases.")


def fio(files: list[Path], seconds: int = 15, huge_pages: bool = False, jobs: int = 4) -> float:
    """Bytes a second of random 16 MiB direct reads, `jobs` at a time."""
    names = ":".join(str(file).replace(":", "\\:") for file in files)
    line = ["fio", "--name=drive", *FIO_READS.split(), f"--runtime={seconds}", "--group_reporting"]
    line += [f"--numjobs={jobs}", f"--filename={names}", "--output-format=json"]
    tuned = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if huge_pages else {}
    return json.loads(subprocess.check_output(line, env=os.environ | tuned))["jobs"][0]["read"][
        "bw_bytes"
    ]


def spread(values: list[float], digits: int = 2) -> str:
    """The median, then the range."""
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
