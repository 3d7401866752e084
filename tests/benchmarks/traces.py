"""Reads a 1 GB trace of K3's shape: the time beside a bare `json.loads`, and the peak memory."""

import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from deltafin.warmer.heat import count_uses
from deltafin.warmer.traces.records import ModelTrace
from deltafin.warmer.traces.router_shape import RouterShape
from support.traces import draw_routes, lines_of, uses_of

K3 = RouterShape("moonshotai/Kimi-K3", "", tuple(range(1, 93)), 896, 16)
SAMPLE = 10
"""The baseline reads one part in this many."""


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1, 1024)[sys.platform == "linux"]


def _read(path):
    began = time.perf_counter()
    uses = sum(count_uses(rows, (len(K3.layers), K3.experts)) for rows in ModelTrace(path, K3))
    return uses, time.perf_counter() - began, _peak()


def main():
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as reader:
        path, before = Path(folder) / "trace.jsonl", reader.submit(_peak).result()
        lines = lines_of(K3, routes := draw_routes(K3, 50))
        part = b"".join(lines)
        parts = -(-(10**9) // len(part))
        with path.open("wb") as file:
            file.writelines(itertools.repeat(part, parts))
        uses, seconds, peak = reader.submit(_read, path).result()
        if (uses != parts * uses_of(K3, routes)).any():
            raise SystemExit("The counts are wrong.")
        began = time.perf_counter()
        with path.open() as file:
            for line in itertools.islice(file, parts * len(lines) // SAMPLE):
                json.loads(line)
        bare = (time.perf_counter() - began) * SAMPLE
    print(f"{parts * len(lines):,} records in {seconds:.1f} s, {bare / seconds:.1f}x json.loads.")
    print(f"Peak memory: {peak / 1e6:.0f} MB, and {before / 1e6:.0f} MB before reading.")


if __name__ == "__main__":
    main()
