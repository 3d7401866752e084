"""The int8 spine: a second catalog of a model, and the rounding that fills its matrix units.

Names and rounding are upstream Deltafin's, so its files and what is built here are the same bytes.
"""

import math
from collections import defaultdict

import numpy as np

from deltafin.tiers.catalog.cutting import SMALLEST_UNIT, Rows, Tables, fill_units
from deltafin.tiers.catalog.derived import Array, OriginalRows, Outputs, spliced
from deltafin.tiers.catalog.quantized import CODE_DTYPES
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Catalog, Kind, Tensor
from deltafin.tiers.errors import ModelError

CODES = ".i8"
SCALES = ".sc"
"""Ends the name of a matrix's file of scales, and of that tensor."""
LARGEST_CODE = 127
STEP_VALUES = 1 << 17
"""Rounded at a time, so that the temporaries stay in a CPU's cache."""


def derive(original: Catalog) -> Catalog:
    """The same resident, lookup and expert units, around matrix units of int8 rows and scales."""
    by_layer: dict[int, dict[Tensor, None]] = defaultdict(dict)
    for unit in original.of_kind(Kind.MATRIX).tolist():
        for piece in original.pieces_of(unit):
            by_layer[original.layers[unit]][piece.tensor] = None
    if any(tensor.dtype in CODE_DTYPES for tensors in by_layer.values() for tensor in tensors):
        raise ModelError(
            "This checkpoint's spine is already quantized, so it cannot have an int8 spine: "
            "use --spine original."
        )
    size = max(int(original.sizes[original.of_kind(Kind.EXPERT)].max()), SMALLEST_UNIT)
    files, tables = list(original.files), Tables()
    for layer, tensors in by_layer.items():
        codes = []
        for name, _, shape in tensors:
            codes.append(Stored(name, "I8", shape, len(files), 0, math.prod(shape)))
            files += [name + CODES, name + SCALES]
        # Scales come on top of `size`. Else a layer that just fills a unit would spill a sliver.
        tables.add_all(Kind.MATRIX, layer, map(_with_scales, fill_units(codes, size)))
    return spliced(original, tables.catalog(files))


def _with_scales(unit: list[Rows]) -> list[Rows]:
    both = []
    for codes, row, rows in unit:
        count = codes.shape[0]
        scales = Stored(codes.name + SCALES, "F16", (count,), codes.file + 1, 0, 2 * count)
        both += [(codes, row, rows), (scales, row, rows)]
    return both


def fill(outputs: Outputs, original_rows: OriginalRows) -> None:
    for (piece, codes), (_, scales) in zip(outputs[::2], outputs[1::2], strict=True):
        for place, rows in original_rows(piece):
            quantize(piece.tensor.name, rows, codes[place], scales[place])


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
