"""The int8 spine: a second catalog of a model, and the rounding that fills its matrix units.

Names and rounding are upstream Deltafin's, so its files and what is built here are the same bytes.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.cutting import SMALLEST_UNIT, Rows, Tables, pack
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.quantized import refuse_int8
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Catalog, Kind, Table, Tensor, TensorRows
from deltafin.tiers.errors import ModelError

CODES = ".i8"
SCALES = ".sc"
"""Ends the name of a matrix's file of scales, and of that tensor."""
LARGEST_CODE = 127
STEP_VALUES = 1 << 17
"""Rounded at a time, so that the temporaries stay in a CPU's cache."""

_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}

Array = npt.NDArray[Any]


def derive(original: Catalog) -> Catalog:
    """The same resident, lookup and expert units, around matrix units of int8 rows and scales."""
    refuse_int8(original)
    matrices = original.of_kind(Kind.MATRIX).tolist()
    by_layer: dict[int, dict[Tensor, None]] = defaultdict(dict)
    for unit in matrices:
        for piece in original.pieces_of(unit):
            by_layer[original.layers[unit]][piece.tensor] = None
    size = max(int(original.sizes[original.of_kind(Kind.EXPERT)].max()), SMALLEST_UNIT)
    files, tables = list(original.files), Tables()
    for layer, tensors in by_layer.items():
        codes = []
        for name, _, shape in tensors:
            codes.append(Stored(name, "I8", shape, len(files), 0, math.prod(shape)))
            files += [name + CODES, name + SCALES]
        # Scales come on top of `size`. Else a layer that just fills a unit would spill a sliver.
        tables.add_all(Kind.MATRIX, layer, map(_with_scales, pack(codes, size)))
    return _spliced(original, range(matrices[0], matrices[-1] + 1), tables.catalog(files))


def _with_scales(unit: list[Rows]) -> list[Rows]:
    both = []
    for codes, row, rows in unit:
        count = codes.shape[0]
        scales = Stored(codes.name + SCALES, "F16", (count,), codes.file + 1, 0, 2 * count)
        both += [(codes, row, rows), (scales, row, rows)]
    return both


def _spliced(outer: Catalog, gap: range, inner: Catalog) -> Catalog:
    """`outer` with the units of `inner` in place of those in `gap`."""
    first, end = outer.units[gap.start], outer.units[gap.stop]
    middle, tail, pieces = (
        inner.units[:-1].copy(),
        outer.units[gap.stop :].copy(),
        inner.pieces.copy(),
    )
    pieces["tensor"] += len(outer.tensors)
    for field in ("piece", "extent"):
        middle[field] += first[field]
        tail[field] += first[field] + inner.units[-1][field] - end[field]

    def around(table: Table, field: str, new: Table) -> Table:
        return np.concatenate([table[: first[field]], new, table[end[field] :]])

    return Catalog(
        inner.files,
        outer.tensors + inner.tensors,
        np.concatenate([outer.units[: gap.start], middle, tail]),
        around(outer.pieces, "piece", pieces),
        around(outer.extents, "extent", inner.extents),
    )


def quantize(name: str, rows: Array, codes: Array, scales: Array) -> None:
    """Rounds `rows` (uint16 is BF16) into int8 `codes`, with a float16 scale for each row.

    A row whose scale is too small for float16 becomes zeros: none of its weights reached 4e-6.
    """
    step = max(1, STEP_VALUES // rows.shape[1])
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        if rows.dtype == np.uint16:
            values = np.left_shift(rows[part], 16, dtype=np.uint32).view(np.float32)
        else:
            values = rows[part].astype(np.float32)
        with np.errstate(all="ignore"):
            scale = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(LARGEST_CODE)
            scale[scale == 0] = 1
            scales[part] = scale
            if not np.isfinite(scales[part]).all():
                raise ModelError(
                    f"{name} holds a NaN, or a weight too large for an int8 spine: "
                    "run `deltafin verify`, and use --spine original."
                )
            values /= scale[:, None]
        np.rint(values, out=values)
        codes[part] = values.clip(-LARGEST_CODE, LARGEST_CODE, out=values)


class Origins:
    """Where each unit of an int8 catalog comes from in the original one."""

    def __init__(self, original: Catalog, derived: Catalog) -> None:
        self.original = original
        self.derived = derived
        units = derived.of_kind(Kind.MATRIX)
        self.matrices = range(int(units[0]), int(units[-1]) + 1)
        """The int8 units."""
        self._holders: dict[str, list[tuple[int, TensorRows]]] = defaultdict(list)
        for unit in original.of_kind(Kind.MATRIX).tolist():
            for piece in original.pieces_of(unit):
                self._holders[piece.tensor.name].append((unit, piece))

    def same_as(self, unit: int) -> int:
        """The original's number for a unit that both catalogs have."""
        return unit if unit < self.matrices.start else unit + len(self.original) - len(self.derived)

    def overlapping(self, codes: TensorRows) -> list[tuple[int, TensorRows]]:
        """The original units, and their pieces, that hold some of these rows."""
        return [
            (unit, piece)
            for unit, piece in self._holders[codes.tensor.name]
            if piece.row < codes.row + codes.rows and codes.row < piece.row + piece.rows
        ]

    def made_from(self, unit: int) -> set[int]:
        pieces = self.derived.pieces_of(unit)[::2]
        return {origin for codes in pieces for origin, _ in self.overlapping(codes)}


class Quantizer:
    """Makes int8 units on one thread. In order, they read each original unit once."""

    def __init__(
        self, origins: Origins, buffer: memoryview, read: Callable[[int, memoryview], Starts]
    ) -> None:
        """`buffer` has room for one original unit, which `read` puts there."""
        self._origins = origins
        self._buffer = buffer
        self._read = read
        self._held: tuple[int, Starts] | None = None

    def fill(self, unit: int, slot: memoryview) -> Starts:
        derived = self._origins.derived
        starts, _ = payload.packed(derived.extents_of(unit))
        pieces = derived.pieces_of(unit)
        for codes, scales in zip(pieces[::2], pieces[1::2], strict=True):
            outputs = _view(slot, starts, codes, "i1"), _view(slot, starts, scales, "<f2")
            for origin, piece in self._origins.overlapping(codes):
                rows = _view(self._buffer, self._hold(origin), piece, _FLOATS[piece.tensor.dtype])
                skipped, done = max(0, codes.row - piece.row), max(0, piece.row - codes.row)
                count = min(piece.rows - skipped, codes.rows - done)
                targets = (output[done : done + count] for output in outputs)
                quantize(piece.tensor.name, rows[skipped : skipped + count], *targets)
        return starts

    def _hold(self, origin: int) -> Starts:
        if self._held is None or self._held[0] != origin:
            self._held = None  # A read that fails leaves the buffer half written.
            self._held = origin, self._read(origin, self._buffer)
        return self._held[1]


def _view(slot: memoryview, starts: Starts, piece: TensorRows, dtype: str) -> Array:
    shape = (piece.rows, *piece.tensor.shape[1:])
    offset = starts[piece.extent] + piece.offset
    return np.frombuffer(slot, dtype, math.prod(shape), offset).reshape(shape)
