"""Writes checkpoints with K3's real width and random weights, for benchmarks.

sparse: all 93 layers and 896 experts, nearly all holes: 1.56 TB on paper, under 2 GB on disk.
filled: a few layers with every byte written, about 20 GB.
"""

import argparse
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from support import k3_plan
from support.shards import ITEM_BYTES, Shard, Tensor, draw, encode
from support.vocabularies import K3_CONTROL_IDS, ORDINARY_RANKS

# The bytes to write for a tensor, each piece with its offset in the tensor.
Pieces = Iterator[tuple[int, bytes | memoryview]]

_SPARSE_BYTES = 2 * 10**9
_FILLED_BYTES = 20 * 10**9
_HEADROOM_BYTES = 10**9
_SMALL_BYTES = 1 << 20
_FLUSH_BYTES = 256 << 20


class CannotWrite(Exception):
    """The folder or its drive cannot take the checkpoint."""


def make_sparse(folder: Path | str) -> Path:
    """Writes the whole of K3, with only routers, small tensors and some table rows filled.

    Every layer adds zero, so a token's routes follow from its embedding. Ordinary text and
    control ids have embeddings, and the head leads from each letter pair to the next, so an
    answer changes its routes at every token for hundreds of tokens.
    """
    text = k3_plan.plan_config(k3_plan.REAL)
    with _claimed(Path(folder), _SPARSE_BYTES) as folder:
        _require_holes(folder)
        _write(folder, text, k3_plan.plan_shards(text), _SparseWeights(text).pieces)
    return folder


def make_filled(folder: Path | str, layers: int = 4, experts: int | None = None) -> Path:
    """Writes `layers` layers in full: a dense one first, MLA last, and KDA and MLA between."""
    return write_filled(folder, filled_config(layers, experts))


def write_filled(folder: Path | str, text: dict) -> Path:
    """The same for any `text_config`."""
    shards = k3_plan.plan_shards(text)
    with _claimed(Path(folder), sum(shard.size for shard in shards)) as folder:
        _write(folder, text, shards, _PooledWeights(text).pieces)
    return folder


def filled_config(layers: int = 4, experts: int | None = None) -> dict:
    """The filled checkpoint's `text_config`, by default with the experts that make 20 GB."""
    chosen = k3_plan.REAL["num_experts_per_token"]
    if layers < 2:
        raise ValueError("At least 2 layers are needed, since the first has no experts.")
    if experts is not None and experts < chosen:
        raise ValueError(f"At least {chosen} experts are needed, since each token takes {chosen}.")

    def config(count: int) -> dict:
        return k3_plan.plan_config(k3_plan.REAL, num_hidden_layers=layers, num_experts=count)

    def size(count: int) -> int:
        return sum(shard.size for shard in k3_plan.plan_shards(config(count)))

    if experts is None:
        fitting = 1 + (_FILLED_BYTES - size(1)) // (size(2) - size(1))
        # Never so few that every token takes the same ones.
        experts = max(fitting, 2 * chosen)
    return config(experts)


KINDS = {"sparse": make_sparse, "filled": make_filled}


@contextmanager
def temporary(kind: str, parent: Path | str | None = None) -> Iterator[Path]:
    """A "sparse" or "filled" checkpoint in a new folder under `parent`, removed on leaving."""
    with tempfile.TemporaryDirectory(prefix=f"k3-{kind}-", dir=parent) as folder:
        yield KINDS[kind](folder)


class _SparseWeights:
    def __init__(self, text: dict):
        self._text = text
        self._rng = np.random.default_rng(0)
        self._ordinary = self._embeddings(ORDINARY_RANKS)

    def pieces(self, tensor: Tensor) -> Pieces:
        row_bytes = tensor.nbytes // tensor.shape[0]
        if tensor.name == k3_plan.EMBEDDING:
            yield 0, encode(self._ordinary, tensor.dtype)
            controls = encode(self._embeddings(K3_CONTROL_IDS), tensor.dtype)
            yield tensor.nbytes - len(controls), controls
        elif tensor.name == k3_plan.HEAD:
            predecessors = np.roll(self._ordinary[256:], 1, axis=0)
            yield 256 * row_bytes, encode(predecessors * (16 / tensor.shape[1]), tensor.dtype)
        elif _is_small(tensor) or tensor.name.endswith(".gate.weight"):
            yield 0, encode(k3_plan.draw_tensor(self._rng, tensor, self._text), tensor.dtype)

    def _embeddings(self, rows: int) -> np.ndarray:
        return self._rng.standard_normal((rows, self._text["hidden_size"]), np.float32)


class _PooledWeights:
    """Cuts large tensors from pools of random values, as drawing them is slower than a drive."""

    _PIECE_ITEMS = 6 << 20
    _SHIFTS = 1 << 20

    def __init__(self, text: dict):
        self._text = text
        self._rng = np.random.default_rng(0)
        self._pools: dict[tuple, memoryview] = {}
        self._cuts: Counter[tuple] = Counter()

    def pieces(self, tensor: Tensor) -> Pieces:
        if _is_small(tensor):
            yield 0, encode(k3_plan.draw_tensor(self._rng, tensor, self._text), tensor.dtype)
            return
        kind = tensor.dtype, tensor.low, tensor.high
        if kind not in self._pools:
            values = draw(self._rng, tensor, (self._PIECE_ITEMS + self._SHIFTS,))
            if tensor.dtype == "BF16":  # Gaussian, since how well weights pack depends on it.
                values = self._rng.normal(values.mean(), values.std(), len(values)).astype("f")
            self._pools[kind] = memoryview(encode(values, tensor.dtype))
        item = ITEM_BYTES[tensor.dtype]
        step = (self._PIECE_ITEMS - self._PIECE_ITEMS % tensor.shape[-1]) * item
        for offset in range(0, tensor.nbytes, step):
            # Whole rows, each cut one item further on: so no two experts are equal, and no two
            # rows of the head, which would tie their logits.
            start = self._cuts[kind] % self._SHIFTS * item
            self._cuts[kind] += 1
            yield offset, self._pools[kind][start : start + min(step, tensor.nbytes - offset)]


def _is_small(tensor: Tensor) -> bool:
    return tensor.dtype != "U8" and tensor.nbytes <= _SMALL_BYTES


@contextmanager
def _claimed(folder: Path, needed: int) -> Iterator[Path]:
    """Gives an empty folder with room for `needed` bytes, and undoes it if the writing fails."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise CannotWrite(f"{folder} is not an empty folder.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    needed += _HEADROOM_BYTES
    if free < needed:
        raise CannotWrite(
            f"{folder} needs {needed / 1e9:.1f} GB, but its drive has {free / 1e9:.1f} GB free."
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except BaseException:
        for path in folder.iterdir():
            path.unlink()
        if not existed:
            folder.rmdir()
        raise


def _require_holes(folder: Path) -> None:
    """On a file system without holes, such as exFAT, the shards would fill the drive."""
    size = 64 << 20
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(size)
        if os.fstat(probe.fileno()).st_blocks * 512 > size // 2:
            raise CannotWrite(f"The file system of {folder} has no sparse files.")


def _write(
    folder: Path, text: dict, shards: list[Shard], pieces: Callable[[Tensor], Pieces]
) -> None:
    for shard in shards:
        with (folder / shard.file).open("wb") as file:
            if hasattr(fcntl, "F_NOCACHE"):
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
            file.truncate(shard.size)
            start = unflushed = file.write(shard.preamble)
            for tensor in shard.tensors:
                for offset, piece in pieces(tensor):
                    file.seek(start + offset)
                    unflushed += file.write(piece)
                    if unflushed >= _FLUSH_BYTES:
                        _drop_from_page_cache(file)
                        unflushed = 0
                start += tensor.nbytes
            _drop_from_page_cache(file)
    k3_plan.write_small_files(folder, text, shards)


def _drop_from_page_cache(file: BinaryIO) -> None:
    """Cached weights would push out other programs' pages and flatter the benchmark."""
    file.flush()
    os.fsync(file.fileno())  # Only clean pages can be dropped.
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `kill` cleans up too.
    try:
        folder = KINDS[arguments.kind](arguments.folder)
    except (CannotWrite, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted, and removed what was written.")
    stats = [path.stat() for path in folder.iterdir()]
    size, used = sum(s.st_size for s in stats), sum(s.st_blocks * 512 for s in stats)
    print(f"Wrote {folder}: {size / 1e9:,.1f} GB, of which {used / 1e9:.1f} GB on disk.")


if __name__ == "__main__":
    main()
