"""What this machine can do at best: how fast its drives and its memory deliver bytes."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.memory import huge_pages
from deltafin.tiers.sizes import GIB, MIB
from deltafin.tiers.system.direct_io import DirectFile
from deltafin.tiers.system.hung_calls import HungCallGuard, start
from deltafin.tiers.system.machine import read_memory, usable_cores

BLOCK = 16 * MIB
MOST_FILES = 4096
WEIGHTS = (".unit", ".safetensors", ".bin", ".npz")
MEMORY_SAMPLE = GIB
"""Far more than any processor's cache."""


@dataclass(frozen=True)
class Sample:
    """Blocks of one drive's files, each as a path, an offset and a length."""

    name: str
    blocks: Sequence[tuple[Path, int, int]]


def sample_of(name: str, folders: Sequence[Path]) -> Sample:
    """In random order, and none twice until all were read, so that no cache on the way helps."""
    found = itertools.chain.from_iterable(map(_weight_files, folders))
    files = HungCallGuard(f"The drive {name}").each(itertools.islice(found, MOST_FILES))
    blocks = [
        (path, at, min(BLOCK, size - at)) for path, size in files for at in range(0, size, BLOCK)
    ]
    random.shuffle(blocks)
    return Sample(name, blocks)


def _weight_files(folder: Path) -> Iterator[tuple[Path, int]]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name.endswith(WEIGHTS)):
            try:
                yield path, path.stat().st_size
            except FileNotFoundError:
                continue  # Evicted, or moved to another drive.


def read_speed(samples: Sequence[Sample], seconds: float) -> float:
    """Bytes a second of direct reads from all these drives at once. It writes nothing."""
    started, readers = time.perf_counter(), []
    for sample in samples:
        guard, blocks = HungCallGuard(f"The drive {sample.name}"), itertools.cycle(sample.blocks)
        read = partial(_read_until, blocks, started + seconds)
        readers += [(guard, start(read)) for _ in range(READERS)]
    return sum(guard.result(reader) for guard, reader in readers) / (time.perf_counter() - started)


def _read_until(blocks: Iterator[tuple[Path, int, int]], deadline: float) -> int:
    buffer, done = huge_pages.private(BLOCK), 0
    for path, offset, length in blocks:
        try:
            with DirectFile(path) as file:
                file.read_into(buffer, offset, length)
            done += length
        except FileNotFoundError:
            pass  # As above.
        if time.perf_counter() > deadline:
            break
    return done


def memory_speed(seconds: float) -> float:
    """Bytes a second that the cores in use read together."""
    cores = usable_cores()
    parts = [np.ones(_memory_sample() // cores // 8, np.int64) for _ in range(cores)]

    def sweep() -> None:
        for reader in [start(part.max) for part in parts]:
            reader.result()

    return sum(part.nbytes for part in parts) / _fastest(sweep, seconds)


def device_speed(seconds: float) -> float:
    """The same for MLX's default device. A GPU reads even shared memory faster than cores."""
    import mlx.core as mx

    values = mx.arange(_memory_sample() // 4, dtype=mx.int32)
    mx.eval(values)
    return values.nbytes / _fastest(lambda: mx.eval(values.sum()), seconds)


def _memory_sample() -> int:
    return max(MIB, min(MEMORY_SAMPLE, read_memory().available // 4))


def _fastest(action: Callable[[], None], seconds: float) -> float:
    deadline, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 2 or time.perf_counter() < deadline:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)
