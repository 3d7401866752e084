"""Reads and checks the safetensors headers of a checkpoint, wherever it lies."""

import fnmatch
import math
import operator
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Protocol

import msgspec

from deltafin.tiers.errors import GGUF, ModelError, gguf_error

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
LARGEST_HEADER = 100_000_000  # The format's own limit.
LARGEST_SMALL_FILE = 256_000_000

ITEM_SIZES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U32": 4, "I64": 8}
ITEM_SIZES |= {"F8_E4M3": 1, "F8_E8M0": 1}

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class Checkpoint(Protocol):
    """A folder or a hub repo, as far as building a catalog needs it."""

    @property
    def name(self) -> str: ...

    def small_file(self, file: str) -> bytes | None:
        """A whole file, or None if there is none of that name."""

    def read(self, file: str, offset: int, length: int) -> bytes: ...

    def size(self, file: str) -> int | None:
        """A shard's length, or None if there is none of that name."""

    def names(self) -> list[str]:
        """The files at its top, as far as they can be listed."""


class Stored(msgspec.Struct, gc=False):
    """A tensor and its place in a shard. K3 has half a million, which the collector must skip."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: int
    offset: int
    length: int


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


_decode_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_HeaderEntry).decode


def list_shards(checkpoint: Checkpoint, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files that hold wanted tensors. Others, such as a vision tower's, may be absent."""
    data, problem, shards = checkpoint.small_file(INDEX_FILE), None, [SINGLE_FILE]
    try:
        if data is not None:
            shards = _indexed(checkpoint, msgspec.json.decode(data, type=_Index), is_wanted)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        shards, problem = [], _malformed(checkpoint, INDEX_FILE, str(error))
    if shards and checkpoint.size(shards[0]) is not None:
        return shards
    # mlx-lm reads no index, so a folder that runs there may have none, or one of other shards.
    found = sorted(fnmatch.filter(checkpoint.names(), "model*.safetensors"))
    if found and set(found).isdisjoint(shards):
        return found
    if problem := problem or (None if found else other_format(checkpoint)):
        raise problem
    return shards


def other_format(checkpoint: Checkpoint) -> ModelError | None:
    """The refusal of one whose weights are not safetensors."""
    names = checkpoint.names()
    if gguf := next((name for name in names if name.lower().endswith(GGUF)), None):
        return gguf_error(f"{gguf} in {checkpoint.name}")
    if fnmatch.filter(names, "pytorch_model*.bin"):
        return ModelError(
            f"{checkpoint.name} has its weights as PyTorch's .bin files, which Deltafin does not "
            "read: use a checkpoint with safetensors weights."
        )
    return None


def _indexed(checkpoint: Checkpoint, index: _Index, is_wanted: Callable[[str], bool]) -> list[str]:
    shards = sorted({file for name, file in index.weight_map.items() if is_wanted(name)})
    for shard in shards:
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in shard:
            raise _malformed(checkpoint, INDEX_FILE, f"{shard!r} lies outside the checkpoint")
    return shards


def read_header(checkpoint: Checkpoint, shard: str, number: int) -> list[Stored]:
    """The tensors of one shard, in the order in which they lie."""
    size = checkpoint.size(shard)
    if size is None:
        raise ModelError(f"{checkpoint.name} lacks {shard}: download the whole checkpoint.")
    if size < 8:
        raise _truncated(checkpoint, shard, size, 8)
    length = int.from_bytes(checkpoint.read(shard, 0, 8), "little")
    if not 2 <= length <= LARGEST_HEADER:
        raise _malformed(checkpoint, shard, "it does not start with a safetensors header")
    base = 8 + length
    if base > size:
        raise _truncated(checkpoint, shard, size, base)
    tensors = []
    try:
        entries = _decode_header(checkpoint.read(shard, 8, length))
        entries.pop("__metadata__", None)
        for name, raw in entries.items():
            entry = _decode_entry(raw)
            start, end = entry.data_offsets
            place = number, base + start, end - start
            tensors.append(Stored(name, entry.dtype, entry.shape, *place))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _malformed(checkpoint, shard, str(error)) from error

    tensors.sort(key=operator.attrgetter("offset", "length"))
    end = base
    for tensor in tensors:
        if tensor.offset < end or tensor.length < 0:
            raise _malformed(checkpoint, shard, f"{tensor.name} overlaps another tensor")
        item_size = ITEM_SIZES.get(tensor.dtype)
        if item_size and tensor.length != item_size * math.prod(tensor.shape):
            raise _malformed(checkpoint, shard, f"the length of {tensor.name} belies its shape")
        end = tensor.offset + tensor.length
    if end > size:
        raise _truncated(checkpoint, shard, size, end)
    return tensors


def _malformed(checkpoint: Checkpoint, file: str, why: str) -> ModelError:
    return ModelError(f"{file} in {checkpoint.name} is malformed ({why}): download it again.")


def _truncated(checkpoint: Checkpoint, file: str, size: int, needed: int) -> ModelError:
    return ModelError(
        f"{file} in {checkpoint.name} is truncated, with {size:,} of at least {needed:,} bytes: "
        "download it again."
    )
