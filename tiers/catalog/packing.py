"""A unit whose BF16 matrices are packed: its size, where its parts lie, and the way there and back.

All sizes follow from the catalog alone, since the side list has a fixed length. A unit whose
misses do not fit in it stays as it is.
"""

from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.packed_rows import (
    INDEX_BYTES,
    MISS_BYTES,
    Array,
    PackedRows,
    pack_rows,
    row_bytes,
    unpack_rows,
)
from deltafin.tiers.catalog.payload import EXTENT_ALIGNMENT, Mask, Starts
from deltafin.tiers.catalog.quantized import COMPANIONS
from deltafin.tiers.catalog.safetensors import ITEM_SIZES
from deltafin.tiers.catalog.units import Catalog, Extent, Indices, Kind, Tensor, TensorRows

WEIGHTS_PER_MISS, SPARE_MISSES = 256, 16
FEWEST_COLUMNS, MOST_COLUMNS = 32, (1 << 24) - 1
LEAST_GAIN = 16
"""A unit is packed if that saves this part of it, and leaves its file with another size."""

Size = TypeVar("Size", int, Indices)


class PackedPiece(NamedTuple):
    piece: TensorRows
    start: int
    length: int
    index_start: int | None
    """None for a piece that is kept as it is."""


class PackedUnit(NamedTuple):
    pieces: list[PackedPiece]
    side_start: int
    size: int

    def rows_of(self, each: PackedPiece, memory: Array) -> PackedRows:
        """Views of the unit's bytes."""
        assert each.index_start is not None
        rows, misses = each.piece.rows, (self.size - self.side_start) // MISS_BYTES
        return PackedRows(
            memory[each.start : each.start + each.length].reshape(rows, -1),
            np.ndarray((rows, 2), np.uint32, memory, each.index_start),
            np.ndarray(misses, np.uint32, memory, self.side_start),
        )


class Packing:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @cached_property
    def sizes(self) -> Indices:
        """Each unit's bytes when packed, or 0 for one that is never packed."""
        catalog = self._catalog
        firsts, (lengths, indices, weights) = (
            catalog.units["piece"][:-1],
            self._measure(slice(None)),
        )
        sizes = np.add.reduceat(_padded(lengths) + _padded(indices), firsts)
        sizes += _side_bytes(np.add.reduceat(weights, firsts))
        saved = catalog.sizes - sizes
        gains = (saved * LEAST_GAIN >= catalog.sizes) & (saved > EXTENT_ALIGNMENT)
        return np.asarray(sizes * (gains & ~catalog.is_of(Kind.RESIDENT)))

    def sizes_if(self, is_packed: Mask | bool) -> Indices:
        """Each unit's bytes, if those are packed that are marked and can be."""
        return np.where((self.sizes > 0) & is_packed, self.sizes, self._catalog.sizes)

    def rooms_if(self, is_packed: Mask | bool) -> Indices:
        """As `sizes_if`, the smallest slot that takes each unit."""
        packed = payload.whole_pages(self.sizes + payload.TRAILER_ROOM)
        return np.where((self.sizes > 0) & is_packed, packed, self.plain_rooms)

    @cached_property
    def plain_rooms(self) -> Indices:
        return payload.rooms(self._catalog)

    def scratch(self, unit: int) -> memoryview:
        """Memory that takes the unit, packed or not, aligned for a direct read."""
        # From the allocator, since the faults of a fresh mapping cost six times the packing.
        size = int(self.plain_rooms[unit])
        memory = np.empty(size + payload.SLOT_MULTIPLE, np.uint8)
        return memory[-memory.ctypes.data % payload.SLOT_MULTIPLE :][:size].data

    def extent_of(self, unit: int) -> Extent:
        """A packed unit is a single one, of no file."""
        return Extent(0, 0, int(self.sizes[unit]))

    def layout(self, unit: int) -> PackedUnit:
        lengths, indices, _ = self._measure(slice(*self._catalog.units["piece"][unit : unit + 2]))
        pieces, end = [], 0
        for piece, length, index in zip(
            self._catalog.pieces_of(unit), lengths.tolist(), indices.tolist(), strict=True
        ):
            pieces.append(PackedPiece(piece, end, length, end + _padded(length) if index else None))
            end += _padded(length) + _padded(index)
        return PackedUnit(pieces, end, int(self.sizes[unit]))

    def pack(self, unit: int, data: memoryview, starts: Starts, out: memoryview) -> bool:
        """False if the unit stays as it is. The same weights always give the same bytes."""
        layout, given, memory = self.layout(unit), _bytes(data), _bytes(out)
        used: int | None = 0
        memory[layout.side_start : layout.size] = 0
        for each in layout.pieces:
            end = each.start + each.length
            memory[end : _padded(end)] = 0
            if each.index_start is None:
                memory[each.start : end] = given[_start(each, starts) :][: each.length]
                continue
            end = each.index_start + each.piece.rows * INDEX_BYTES
            memory[end : _padded(end)] = 0
            used = pack_rows(_weights(each, given, starts), layout.rows_of(each, memory), used or 0)
            if used is None:
                return False
        return True

    def unpack(self, unit: int, data: memoryview, out: memoryview) -> Starts:
        """Raises StoreError if it is damaged."""
        layout, given, memory = self.layout(unit), _bytes(data), _bytes(out)
        starts, _ = payload.laid_out(self._catalog.extent_rows(unit))
        for each in layout.pieces:
            if each.index_start is None:
                memory[_start(each, starts) :][: each.length] = given[each.start :][: each.length]
            else:
                weights = _weights(each, memory, starts)
                unpack_rows(layout.rows_of(each, given), weights.shape[1], weights)
        return starts

    @cached_property
    def _rows(self) -> Indices:
        """By tensor, the bytes of a row in a packed unit, those of its index, and its weights."""
        return np.array([_row_of(tensor) for tensor in self._catalog.tensors], np.int64)

    def _measure(self, pieces: slice) -> Indices:
        table = self._catalog.pieces[pieces]
        return np.asarray(self._rows[table["tensor"]].T * table["rows"])


def _row_of(tensor: Tensor) -> tuple[int, int, int]:
    name, dtype, shape = tensor
    is_matrix = dtype == "BF16" and len(shape) == 2 and not name.endswith(COMPANIONS)
    if is_matrix and FEWEST_COLUMNS <= shape[1] <= MOST_COLUMNS:
        return row_bytes(shape[1]), INDEX_BYTES, shape[1]
    return ITEM_SIZES[dtype] * int(np.prod(shape[1:])), 0, 0


def _padded(size: Size) -> Size:
    return size + -size % EXTENT_ALIGNMENT


def _side_bytes(weights: Indices) -> Indices:
    return _padded((weights // WEIGHTS_PER_MISS + SPARE_MISSES) * MISS_BYTES)


def _bytes(memory: memoryview) -> Array:
    return np.frombuffer(memory, np.uint8)


def _start(each: PackedPiece, starts: Starts) -> int:
    return starts[each.piece.extent] + each.piece.offset


def _weights(each: PackedPiece, memory: Array, starts: Starts) -> Array:
    shape = each.piece.rows, each.piece.tensor.shape[1]
    return np.ndarray(shape, np.uint16, memory, _start(each, starts))
