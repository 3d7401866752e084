"""A Granite larger than memory that routes as the real one does, and a process that takes memory.

Each expert's neurons are there five times, and the copies' outputs add up to the original's. So
the model computes Granite's function with 12.3 GB of weights: its text and its routes are real.
"""

import contextlib
import ctypes
import json
import mmap
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.gguf_file import map_tensors, widen
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.machine import read_memory
from support.shards import Shard, Tensor, encode, write_json

SHARES = (1 / 4, 1 / 4, 1 / 4, 1 / 8, 1 / 8)
"""Of an expert's output, for each copy. Powers of two, so that BF16 holds the products exactly."""
LEAST_FREE = 6_000_000_000
STEP = 2**26


def make_wide(granite: Path, folder: Path) -> Path:
    """Does nothing if the folder is complete, which its config.json shows."""
    if (folder / "config.json").exists():
        return folder
    print(f"Writing {folder}.", file=sys.stderr)
    tensors, planned = map_tensors(granite), []
    for name, bits in tensors.items():
        tensor = Tensor(name, "BF16", bits.shape, 0, 0)
        if "block_sparse_moe" in name and bits.ndim == 3:
            tensor = replace(tensor, shape=(len(bits), *_widened(name, bits[0]).shape))
        planned.append(tensor)
    shard = Shard("model.safetensors", planned, metadata={"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / shard.file).open("wb") as file:
        file.write(shard.preamble)
        for tensor in shard.tensors:
            bits = tensors[tensor.name]
            is_same = tensor.shape == bits.shape
            parts = [bits] if is_same else (_widened(tensor.name, expert) for expert in bits)
            file.writelines(part.tobytes() for part in parts)
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(granite / name, folder / name)
    config = json.loads((granite / "config.json").read_text())
    config["intermediate_size"] *= len(SHARES)
    write_json(folder / "config.json", config)
    return folder


def _widened(name: str, expert: np.ndarray) -> np.ndarray:
    if "input_linear" in name:
        return np.concatenate([half for half in np.split(expert, 2) for _ in SHARES])
    values = np.concatenate([widen(expert) * np.float32(share) for share in SHARES], axis=1)
    return np.frombuffer(encode(values, "BF16"), np.uint16).reshape(values.shape)


def uncache(*paths: Path) -> None:
    """So that a turn starts with none of its own pages cached, and none of the other engine's."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def leaving_free(size: int) -> Iterator[dict]:
    """Another process holds and locks all the other free memory, and lets go if this one dies."""
    if size < LEAST_FREE or read_memory().available < size:
        least = format_size(max(size, LEAST_FREE))
        raise SystemExit(f"This case needs {least} of free memory, and a model twice that size.")
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    holder = spawn.Process(target=_hold, args=(size, theirs), daemon=True)
    holder.start()
    theirs.close()
    try:
        held = ours.recv()
        if not held["is_locked"] and psutil.swap_memory().total:
            raise SystemExit("Memory cannot be locked, and would be swapped: raise `ulimit -l`.")
        yield held
        if not holder.is_alive():
            raise SystemExit("The process that held the memory was killed, so the run is void.")
    finally:
        ours.close()
        holder.join()


def _hold(free: int, pipe) -> None:
    with contextlib.suppress(OSError):  # If anything must be killed, let it be this.
        Path("/proc/self/oom_score_adj").write_text("1000")
    libc, blocks, is_locked = ctypes.CDLL(None), [], True
    while read_memory().available - STEP >= free:
        block = np.frombuffer(mmap.mmap(-1, STEP, mmap.MAP_PRIVATE), np.uint8)
        block[:: mmap.PAGESIZE] = 1
        is_locked &= libc.mlock(ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(STEP)) == 0
        blocks.append(block)
    pipe.send({"held": len(blocks) * STEP, "free": read_memory().available, "is_locked": is_locked})
    with contextlib.suppress(EOFError):
        pipe.recv()
