"""Lays planned tensors out as safetensors files, and draws their random values."""

import json
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# In the order of their tensors in a file.
ITEM_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "U8": 1}


@dataclass(frozen=True, slots=True)
class Tensor:
    """A planned tensor, whose values are uniform between `low` and `high`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


def centred(name: str, dtype: str, shape: tuple[int, ...], deviation: float) -> Tensor:
    """A tensor with mean zero and the given standard deviation."""
    bound = deviation * math.sqrt(3)
    return Tensor(name, dtype, shape, -bound, bound)


def matrix(name: str, dtype: str, shape: tuple[int, ...], gain: float = 1.0) -> Tensor:
    """A matrix whose output is about `gain` times as large as its input."""
    return centred(name, dtype, shape, gain / math.sqrt(shape[-1]))


def norm(name: str, dtype: str, width: int) -> Tensor:
    """A norm's weight, far enough from one that leaving it out shows."""
    return Tensor(name, dtype, (width,), 0.6, 1.4)


def draw(rng: np.random.Generator, tensor: Tensor, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Random values for `tensor`, in its own shape unless another is given."""
    shape = shape or tensor.shape
    if tensor.dtype == "U8":
        return rng.integers(int(tensor.low), int(tensor.high), shape, np.uint8, endpoint=True)
    return rng.random(shape, np.float32) * (tensor.high - tensor.low) + tensor.low


def encode(values: np.ndarray, dtype: str) -> bytes:
    """The bytes that store `values` as `dtype`."""
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F32": "<f4", "F16": "<f2", "U8": "u1"}[dtype]).tobytes()


class Shard:
    """One planned file: its name, its tensors in file order, and its header."""

    def __init__(
        self,
        file: str,
        tensors: Iterable[Tensor],
        *,
        metadata: dict[str, str] | None = None,
        padded: bool = True,
    ):
        dtypes = list(ITEM_BYTES)
        self.file = file
        self.tensors = sorted(tensors, key=lambda tensor: (dtypes.index(tensor.dtype), tensor.name))
        records = {"__metadata__": metadata} if metadata else {}
        self.data_bytes = 0
        for tensor in self.tensors:
            span = [self.data_bytes, self.data_bytes + tensor.nbytes]
            records[tensor.name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": span,
            }
            self.data_bytes = span[1]
        header = json.dumps(records, separators=(",", ":")).encode()
        self.header = header + b" " * (-len(header) % 8 if padded else 0)

    @property
    def preamble(self) -> bytes:
        """Everything before the first tensor."""
        return struct.pack("<Q", len(self.header)) + self.header

    @property
    def size(self) -> int:
        return 8 + len(self.header) + self.data_bytes


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_index(folder: Path, shards: list[Shard]) -> None:
    files = {tensor.name: shard.file for shard in shards for tensor in shard.tensors}
    index = {
        "metadata": {"total_size": sum(shard.data_bytes for shard in shards)},
        "weight_map": dict(sorted(files.items())),
    }
    write_json(folder / "model.safetensors.index.json", index)
