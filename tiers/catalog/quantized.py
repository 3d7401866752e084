"""Checkpoints that MLX quantized: which are supported, and the tensors that make up a matrix.

`NAME.weight` holds the codes. `NAME.scales` and, in the affine mode, `NAME.biases` hold a value
for each group of a row. As in mlx-lm, bits and group size follow from these shapes and the model's.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.errors import ModelError

CODE_DTYPE = "U32"
COMPANIONS = (".scales", ".biases")
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)

_MODES = {"affine": (GROUP_SIZES, BITS), "mxfp4": ((32,), (4,))}


def companions_of(matrix: str) -> list[str]:
    return [matrix.removesuffix(".weight") + suffix for suffix in COMPANIONS]


def check_quantization(config: Mapping[str, Any], name: str) -> None:
    """Refuses what no back end multiplies, before anything is downloaded."""
    for mode, *grouping in _settings(config):
        if mode not in _MODES:
            raise _unsupported(name, f"in the mode {mode}")
        if any(value not in known for value, known in zip(grouping, _MODES[mode], strict=True)):
            raise _unsupported(name, "to {1} bits in groups of {0}".format(*grouping))


def affine_groupings(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Each group size and bits that a checked config names."""
    return sorted({(size, bits) for mode, size, bits in _settings(config) if mode == "affine"})


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The mode, group size and bits of the model, then of each module that has its own."""
    if not (table := config.get("quantization")):
        return
    if not isinstance(table, dict):
        raise ModelError("config.json has no usable quantization: download the checkpoint again.")
    for each in (table, *(own for own in table.values() if isinstance(own, dict))):
        yield _grouping(each)


def grouping_of(
    config: Mapping[str, Any], module: str, expert_layer: int | None = None
) -> tuple[str, int, int]:
    """Of one module in a checked config. An expert's is named within the expert."""
    table = config.get("quantization") or {}
    if expert_layer is not None:
        ends = f".switch_mlp.{module}", f".experts.{module}"
        paths = (key for key in table if f".layers.{expert_layer}." in key and key.endswith(ends))
        module = next(paths, module)
    own = table.get(module)
    return _grouping(own if isinstance(own, dict) else table)


def _grouping(table: Mapping[str, Any]) -> tuple[str, Any, Any]:
    mode = str(table.get("mode", "affine"))
    return mode, table.get("group_size") or (64 if mode == "affine" else 32), table.get("bits") or 4


def resident_bytes(catalog: Catalog) -> int:
    """A bound on the client's copy of the resident tensors, which has quantized ones as float32."""
    units = catalog.of_kind(Kind.RESIDENT).tolist()
    tensors = {piece.tensor.name: piece.tensor for u in units for piece in catalog.pieces_of(u)}
    size = catalog.bytes_of(Kind.RESIDENT)
    for name, dtype, shape in tensors.values():
        if dtype == CODE_DTYPE and (scales := tensors.get(companions_of(name)[0])):
            by_words = math.prod(shape) * 32 // min(BITS)
            size += 4 * min(by_words, math.prod(scales.shape) * max(GROUP_SIZES))
    return size


def _unsupported(name: str, how: str) -> ModelError:
    return ModelError(
        f"{name} was quantized by MLX {how}, which is not supported: use the original "
        "checkpoint, or one that `mlx_lm.convert -q` wrote in the mode affine or mxfp4."
    )
