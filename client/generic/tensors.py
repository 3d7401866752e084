"""Sees a checkpoint's tensors as floats, so that mlx-lm's `sanitize` never dequantizes one."""

from collections.abc import Iterable, Mapping
from typing import Any

from deltafin.client.blocks.parameters import Shape
from deltafin.tiers.catalog.quantized import (
    CODE_DTYPES,
    INT4_CODES,
    MLX_CODES,
    companions_of,
    grouping_of,
    is_unused,
    spine_name,
)
from deltafin.tiers.catalog.units import Tensor


def float_shapes(
    tensors: Iterable[Tensor], config: Mapping[str, Any], parameters: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Without scales and offsets. `parameters` are the shapes in mlx-lm's model."""
    found = {spine_name(*each[:2]): each for each in tensors if not is_unused(each.name)}
    shapes = {name: each.shape for name, each in found.items()}
    for name, (_, dtype, shape) in found.items():
        if dtype not in CODE_DTYPES or len(shape) < 2:
            continue
        for companion in companions_of(name, dtype):
            shapes.pop(companion, None)
        if dtype == INT4_CODES:
            shapes[name] = *shape[:-1], 8 * shape[-1]
        elif dtype == MLX_CODES:
            # As in mlx-lm, the model knows better than a config that lacks the module.
            bits = grouping_of(config, name.removesuffix(".weight"))[2]
            shapes[name] = *shape[:-1], parameters.get(name, [32 * shape[-1] // bits])[-1]
    return shapes
