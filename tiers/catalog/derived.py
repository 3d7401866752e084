"""A derived catalog: the original's, with some units in another form, and how those are made."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.safetensors import ITEM_SIZES
from deltafin.tiers.catalog.units import Catalog, Kind, Table, TensorRows

_DTYPES = {"I8": "i1", "F16": "<f2", "F32": "<f4"}
"""Any other, such as BF16, is seen as unsigned integers of its size."""

Array = npt.NDArray[Any]
Outputs = list[tuple[TensorRows, Array]]
"""A derived unit's pieces, each with the array to fill."""
OriginalRows = Callable[[TensorRows], Iterator[tuple[slice, Array]]]
"""Gives the original's rows for a piece in parts, each with its place in the piece."""
Fill = Callable[[Outputs, OriginalRows], None]


def spliced(outer: Catalog, inner: Catalog) -> Catalog:
    """`outer` with the units of `inner` in place of all its own of the same kinds.

    The files of `inner` are those of `outer`, and then new ones that hold all of its units.
    """
    gap = outer.of_kind(*set(inner.kinds))
    head, tail = outer.units[: gap[0]], outer.units[gap[-1] + 1 :].copy()
    first, end = outer.units[gap[0]], outer.units[gap[-1] + 1]
    middle, pieces = inner.units[:-1].copy(), inner.pieces.copy()
    pieces["tensor"] += len(outer.tensors)
    for field in ("piece", "extent"):
        middle[field] += first[field]
        tail[field] += first[field] + inner.units[-1][field] - end[field]

    def around(table: Table, field: str, new: Table) -> Table:
        return np.concatenate([table[: first[field]], new, table[end[field] :]])

    return Catalog(
        inner.files,
        outer.tensors + inner.tensors,
        np.concatenate([head, middle, tail]),
        around(outer.pieces, "piece", pieces),
        around(outer.extents, "extent", inner.extents),
    )


class Origins:
    """Where each unit of a derived catalog comes from. A tensor has the same name in both."""

    def __init__(self, original: Catalog, derived: Catalog) -> None:
        self.original = original
        self.derived = derived
        is_new = np.arange(len(derived.files)) >= len(original.files)
        units = np.flatnonzero(derived.in_files(is_new))
        self.converted = range(int(units[0]), int(units[-1]) + 1)
        """The units that are in the other form."""
        self._holders: dict[str, list[tuple[int, TensorRows]]] = defaultdict(list)
        for unit in original.of_kind(Kind.MATRIX).tolist():
            for piece in original.pieces_of(unit):
                self._holders[piece.tensor.name].append((unit, piece))

    def same_as(self, unit: int) -> int:
        """The original's number for an expert, or for a unit that both catalogs have."""
        is_before = unit < self.converted.start
        return unit if is_before else unit + len(self.original) - len(self.derived)

    def overlapping(self, unit: int, part: TensorRows) -> list[tuple[int, TensorRows]]:
        """The original units, and their pieces, that hold some rows of this piece of a unit."""
        name, expert = part.tensor.name, self.same_as(unit)
        if self.derived.kinds[unit] is Kind.EXPERT:
            return [(expert, p) for p in self.original.pieces_of(expert) if p.tensor.name == name]
        return [
            (origin, piece)
            for origin, piece in self._holders.get(name, ())
            if piece.row < part.row + part.rows and part.row < piece.row + piece.rows
        ]

    def made_from(self, unit: int) -> set[int]:
        pieces = self.derived.pieces_of(unit)
        return {origin for piece in pieces for origin, _ in self.overlapping(unit, piece)}


class Converter:
    """Makes derived units on one thread. In order, they read each original unit once."""

    def __init__(
        self, origins: Origins, fill: Fill, read: Callable[[int, memoryview], Starts]
    ) -> None:
        """`read` puts an original unit into a buffer."""
        self._origins, self._fill, self._read = origins, fill, read
        self._buffer = memoryview(mmap.mmap(-1, payload.slot_size(origins.original)))
        self._held: tuple[int, Starts] | None = None

    def make(self, unit: int, slot: memoryview) -> Starts:
        def original_rows(part: TensorRows) -> Iterator[tuple[slice, Array]]:
            for origin, piece in self._origins.overlapping(unit, part):
                rows = _view(self._buffer, self._hold(origin), piece)
                skipped, done = max(0, part.row - piece.row), max(0, piece.row - part.row)
                count = min(piece.rows - skipped, part.rows - done)
                yield slice(done, done + count), rows[skipped : skipped + count]

        derived = self._origins.derived
        starts, _ = payload.laid_out(derived.extents_of(unit))
        self._fill([(p, _view(slot, starts, p)) for p in derived.pieces_of(unit)], original_rows)
        return starts

    def _hold(self, origin: int) -> Starts:
        if self._held is None or self._held[0] != origin:
            self._held = None  # A read that fails leaves the buffer half written.
            self._held = origin, self._read(origin, self._buffer)
        return self._held[1]


def _view(slot: memoryview, starts: Starts, piece: TensorRows) -> Array:
    _, stored, (_, *row) = piece.tensor
    dtype, offset = _DTYPES.get(stored, f"<u{ITEM_SIZES[stored]}"), starts[piece.extent]
    values = np.frombuffer(slot, dtype, piece.rows * math.prod(row), offset + piece.offset)
    return values.reshape(piece.rows, *row)
