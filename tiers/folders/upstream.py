"""The folders of upstream Deltafin: a file for each expert, and one for each other tensor."""

import errno
import math
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.safetensors import INDEX_FILE, ITEM_SIZES, LARGEST_HEADER
from deltafin.tiers.catalog.units import Catalog, Kind, Tensor, TensorRows
from deltafin.tiers.errors import ModelError
from deltafin.tiers.folders.aligned_reads import ByteRange, read_ranges
from deltafin.tiers.folders.folder import Folder

EXPERTS = "k3-experts"
RESIDENT = "k3-resident/tensors"
META = "k3-meta"
INVENTORY = "tensor_inventory_offsets.json"

_EXPERT = re.compile(r"L(0|[1-9]\d{0,5})-E(0|[1-9]\d{0,5})\.(bin|npz)", re.ASCII)
_MEMBERS = ("w1_p", "w1_s", "w2_p", "w2_s", "w3_p", "w3_s")
_HEADER_READERS = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0


def is_upstream(folder: Path) -> bool:
    return any((folder / part).is_dir() for part in (EXPERTS, RESIDENT, META))


def listing(folder: Path, newest: float = math.inf) -> Iterator[tuple[str, int]]:
    """The names and sizes of its files, if it exists."""
    if folder.is_dir():
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file() and entry.stat().st_mtime_ns <= newest:
                    yield entry.name, entry.stat().st_size


def times(folder: Path) -> Iterator[int]:
    """Of all its weights' files, in nanoseconds."""
    for part in (folder / EXPERTS, folder / RESIDENT):
        yield from ((part / name).stat().st_mtime_ns for name, _ in listing(part))


class Upstream:
    def __init__(self, folder: Path, catalog: Catalog, newest: int | None = None) -> None:
        """Files of a later time than `newest` are not used: they may be other weights."""
        self._newest = math.inf if newest is None else newest
        self.legacy: set[int] = set()
        """The experts that have an `.npz` file."""
        self._folder = folder
        self._catalog = catalog

    def path(self, unit: int, suffix: str) -> Path:
        return self._folder / EXPERTS / f"{self._catalog.key(unit)}{suffix}"

    def units(self) -> Iterator[int]:
        catalog = self._catalog
        for name, size in listing(self._folder / EXPERTS, self._newest):
            match = _EXPERT.fullmatch(name)
            units = catalog.expert_ranges.get(int(match[1]), ()) if match else ()
            if match and int(match[2]) < len(units):
                unit = units[int(match[2])]
                if match[3] == "npz":
                    self.legacy.add(unit)
                if match[3] == "npz" or size == catalog.sizes[unit]:
                    yield unit
        sizes = dict(listing(self._folder / RESIDENT, self._newest))
        for unit in catalog.of_kind(Kind.RESIDENT, Kind.LOOKUP, Kind.MATRIX).tolist():
            if all(sizes.get(p.tensor.name) == _size(p.tensor) for p in catalog.pieces_of(unit)):
                yield unit

    def read(self, unit: int, slot: memoryview) -> Starts:
        pieces = self._catalog.pieces_of(unit)
        if self._catalog.kinds[unit] is not Kind.EXPERT:
            ranges = [self._rows(piece) for piece in pieces]
            return read_ranges(_by_extent(pieces, ranges), slot, self._check)
        if unit in self.legacy and not self.has_raw(unit):
            try:
                return self._read_legacy(unit, pieces, slot)
            except FileNotFoundError:
                pass  # It was converted just now.
        offsets, path = _offsets(pieces), self.path(unit, ".bin")
        ranges = [ByteRange(path, offsets[piece], _size(piece.tensor)) for piece in pieces]
        return read_ranges(_by_extent(pieces, ranges), slot, self._check)

    def has_raw(self, unit: int) -> bool:
        path = self.path(unit, ".bin")
        return path.is_file() and bool(path.stat().st_size == self._catalog.sizes[unit])

    def unpack(self, unit: int) -> bytes:
        """What a legacy expert's raw file would hold. Raises OSError."""
        path, parts = self.path(unit, ".npz"), []
        sizes = [_size(piece.tensor) for piece in _offsets(self._catalog.pieces_of(unit))]
        self._check(path, path.stat())
        try:
            with zipfile.ZipFile(path) as archive:
                for name, size in zip(_MEMBERS, sizes, strict=True):
                    with archive.open(f"{name}.npy") as member:
                        # Not `np.load`, which would allocate whatever a header claims.
                        major, _ = np.lib.format.read_magic(member)
                        _, is_transposed, dtype = _HEADER_READERS[major > 1](member)
                        parts.append(member.read(size + 1))
                    if is_transposed or dtype != np.uint8 or len(parts[-1]) != size:
                        raise ValueError(f"{name} has another size or type")
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as e:
            raise OSError(errno.EIO, f"it is damaged: {e}", str(path)) from e
        return b"".join(parts)

    def _check(self, path: Path, status: os.stat_result) -> None:
        if status.st_mtime_ns > self._newest:
            raise OSError(errno.ESTALE, "it has changed since the import", str(path))

    def _read_legacy(self, unit: int, pieces: list[TensorRows], slot: memoryview) -> Starts:
        data = memoryview(self.unpack(unit))
        starts, _ = payload.laid_out(self._catalog.extents_of(unit))
        for piece, offset in _offsets(pieces).items():
            start, size = starts[piece.extent] + piece.offset, _size(piece.tensor)
            slot[start : start + size] = data[offset : offset + size]
        return starts

    def _rows(self, piece: TensorRows) -> ByteRange:
        width = _size(piece.tensor) // (piece.tensor.shape[0] if piece.tensor.shape else 1)
        path = self._folder / RESIDENT / piece.tensor.name
        return ByteRange(path, piece.row * width, piece.rows * width)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]


def _offsets(pieces: list[TensorRows]) -> dict[TensorRows, int]:
    """In an expert's raw file, which has its tensors in the order of their names."""
    offsets, end = {}, 0
    for piece in sorted(pieces):
        offsets[piece] = end
        end += _size(piece.tensor)
    return offsets


def _by_extent(pieces: list[TensorRows], ranges: list[ByteRange]) -> list[list[ByteRange]]:
    extents: list[list[ByteRange]] = [[] for _ in range(pieces[-1].extent + 1)]
    for piece, part in zip(pieces, ranges, strict=True):
        joined = extents[piece.extent]
        if joined and (joined[-1].path, sum(joined[-1][1:])) == part[:2]:
            joined[-1] = joined[-1]._replace(length=joined[-1].length + part.length)
        else:
            joined.append(part)
    return extents


class _InventoryEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, int]
    shard: str
    hlen: int


class Inventory:
    """Upstream's list of tensors as a `Checkpoint`, so that an import needs no network."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._meta = Folder(folder / META)
        self._shards: dict[str, dict[str, _InventoryEntry]] = defaultdict(dict)
        try:
            data = self._meta.small_file(INVENTORY) or b""
            for name, record in msgspec.json.decode(data, type=dict[str, _InventoryEntry]).items():
                self._shards[record.shard][name] = record
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"{folder / META} has no usable {INVENTORY} ({error}).") from error

    def small_file(self, file: str) -> bytes | None:
        if file != INDEX_FILE:
            return self._meta.small_file(file)
        shards = {name: shard for shard, records in self._shards.items() for name in records}
        return msgspec.json.encode({"weight_map": shards})

    def size(self, file: str) -> int | None:
        return max((8 + r.hlen + r.offsets[1] for r in self._shards[file].values()), default=None)

    def names(self) -> list[str]:
        return sorted(self._shards)

    def read(self, file: str, offset: int, length: int) -> bytes:
        records = self._shards[file]
        size = min(max(0, next(iter(records.values())).hlen), LARGEST_HEADER + 1)
        if not offset:
            return size.to_bytes(8, "little")
        entries = {
            name: {"dtype": r.dtype, "shape": r.shape, "data_offsets": r.offsets}
            for name, r in records.items()
        }
        return msgspec.json.encode(entries)
