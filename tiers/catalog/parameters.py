"""Counts a checkpoint's parameters from its catalog, by the format in which they are stored."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from deltafin.tiers.catalog.quantized import (
    COMPANIONS,
    FP8_CODES,
    INT4_CODES,
    MLX_CODES,
    grouping_of,
)
from deltafin.tiers.catalog.units import Catalog, Kind, Tensor

# MXFP4 as gpt-oss and K3 name it: two codes to a byte, and scales that are no parameters.
_MXFP4_CODES = "_blocks", ".weight_packed"
_SCALES = *COMPANIONS, "_scales"


def spine_parameters(catalog: Catalog, config: Mapping[str, Any]) -> Counter[str]:
    units = catalog.of_kind(Kind.RESIDENT, Kind.LOOKUP, Kind.MATRIX).tolist()
    return _counted({piece.tensor for unit in units for piece in catalog.pieces_of(unit)}, config)


def expert_parameters(catalog: Catalog, config: Mapping[str, Any]) -> Counter[str]:
    """Of one expert from each layer. A layer's experts are all alike."""
    found = Counter[str]()
    for layer, units in catalog.expert_ranges.items():
        tensors = (piece.tensor for piece in catalog.pieces_of(units[0]))
        found += _counted(tensors, config, layer)
    return found


def _counted(
    tensors: Iterable[Tensor], config: Mapping[str, Any], expert_layer: int | None = None
) -> Counter[str]:
    found = Counter[str]()
    for name, dtype, shape in tensors:
        size = math.prod(shape)
        if dtype == MLX_CODES:
            mode, _, bits = grouping_of(config, name.removesuffix(".weight"), expert_layer)
            found[f"{bits}-bit affine" if mode == "affine" else mode.upper()] += size * 32 // bits
        elif dtype == FP8_CODES:
            found["FP8"] += size
        elif dtype == INT4_CODES and name.endswith((".weight", ".weight_packed")):
            found["INT4"] += 8 * size
        elif name.endswith(_MXFP4_CODES):
            found["MXFP4"] += 2 * size
        elif not name.endswith(_SCALES):
            found[dtype] += size
    return found
