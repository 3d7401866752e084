"""Measures how fast drives deliver, by parallel direct reads of a sample."""

import contextlib
import itertools
import os
import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from deltafin.tiers.drives.volumes import READERS, existing, read_space
from deltafin.tiers.memory import huge_pages
from deltafin.tiers.sizes import MIB, round_up
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile
from deltafin.tiers.system.files import bypass_cache, open_private, partial_path, sweep, sync, twice
from deltafin.tiers.system.hung_calls import HungCallGuard, start

BLOCK = 16 * MIB
MOST_FILES = 4096
WEIGHTS = (".unit", ".safetensors", ".bin", ".npz")
SCRATCH = ".deltafin-sample"
SCRATCH_BLOCK, SCRATCH_BLOCKS, SCRATCH_S = 4 * MIB, 16, 0.2

_Block = tuple[Path | DirectFile, int, int]
"""A file, an offset and a length."""


class Sample(NamedTuple):
    name: str
    blocks: Sequence[_Block]


def sample_of(name: str, folders: Sequence[Path]) -> Sample:
    """Of one drive's weights, in random order, so that no cache on the way helps."""
    found = itertools.chain.from_iterable(map(_weight_files, folders))
    files = HungCallGuard(f"The drive {name}").each(itertools.islice(found, MOST_FILES))
    blocks = [
        (path, at, min(BLOCK, size - at)) for path, size in files for at in range(0, size, BLOCK)
    ]
    random.shuffle(blocks)
    return Sample(name, blocks)


def measure(folder: Path) -> float:
    """`read_speed` without weights: it writes a sample, which has no name while it is large."""
    folder = existing(folder)
    count = max(1, min(SCRATCH_BLOCKS, read_space(folder).free // (4 * SCRATCH_BLOCK)))
    sweep(folder, SCRATCH)
    path = partial_path(folder / SCRATCH)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(open(path, "xb", opener=open_private))
        try:
            reader = stack.enter_context(DirectFile(path))
        finally:
            twice(path.unlink)
        bypass_cache(writer.fileno())
        writer.writelines([os.urandom(SCRATCH_BLOCK)] * count)  # Some drives compress.
        writer.flush()
        sync(writer.fileno())
        blocks = [(reader, number * SCRATCH_BLOCK, SCRATCH_BLOCK) for number in range(count)]
        return read_speed([Sample(str(folder), blocks)], SCRATCH_S)


def read_speed(samples: Sequence[Sample], seconds: float) -> float:
    """Bytes a second from all these drives at once. No block is read twice until all were."""
    readers = []
    for name, blocks in samples:
        guard, shared = HungCallGuard(f"The drive {name}"), itertools.cycle(blocks)
        size = round_up(max(length for _, _, length in blocks), ALIGNMENT)
        buffers = (huge_pages.private(size) for _ in range(READERS))
        readers += [(guard, partial(_read, shared, buffer)) for buffer in buffers]
    started = time.perf_counter()
    calls = [(guard, start(partial(read, started + seconds))) for guard, read in readers]
    return sum(guard.result(call) for guard, call in calls) / (time.perf_counter() - started)


def _read(blocks: Iterator[_Block], buffer: memoryview, deadline: float) -> int:
    done = 0
    for file, offset, length in blocks:
        with (
            contextlib.suppress(FileNotFoundError),  # Evicted, or moved to another drive.
            DirectFile(file) if isinstance(file, Path) else contextlib.nullcontext(file) as opened,
        ):
            opened.read_into(buffer, offset, length)
            done += length
        if time.perf_counter() > deadline:
            break
    return done


def _weight_files(folder: Path) -> Iterator[tuple[Path, int]]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name.endswith(WEIGHTS)):
            with contextlib.suppress(FileNotFoundError):
                yield path, path.stat().st_size
