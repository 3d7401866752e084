"""Finds a matrix among a unit's tensors, checks its format, and turns it into floats."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.kernels.backend import Weight, to_float32, to_mlx
from deltafin.tiers.catalog import int8
from deltafin.tiers.catalog.quantized import BITS, GROUP_SIZES
from deltafin.tiers.catalog.units import Tensor

_FLOATS = (np.uint16, np.float16, np.float32)


def weight_in(tensors: Mapping[str, Array], name: str) -> Weight:
    """Views of the linear layer `name`, in the naming of any checkpoint."""
    get = tensors.get
    if (packed := get(f"{name}.weight_packed")) is not None:  # compressed-tensors
        return Weight(packed, tensors[f"{name}.weight_scale"])
    if (blocks := get(f"{name}_blocks")) is not None:  # gpt-oss
        data = blocks.reshape(len(blocks), -1)
        return Weight(data, tensors[f"{name}_scales"], bias=get(f"{name}_bias"))
    data, scales, offsets = tensors[f"{name}.weight"], get(f"{name}.scales"), get(f"{name}.biases")
    if data.dtype == np.int8:
        scales = get(f"{name}.weight{int8.SCALES}")
    elif data.dtype == np.uint32 and offsets is None:
        data = data.view(np.uint8)
    return Weight(data, scales, offsets, get(f"{name}.bias"))


def stand_in(tensor: Tensor) -> Array:
    """An array like the tensor, to check its form by. It takes the memory of one row."""
    return np.broadcast_to(np.zeros(tensor.shape[-1:], DTYPES[tensor.dtype]), tensor.shape)


def fits(weight: Weight, rows: int, columns: int) -> bool:
    """Whether the back ends can multiply by it as a matrix of that shape."""
    data, scales, offsets, bias = weight
    if bias is not None and (bias.shape != (rows,) or bias.dtype not in _FLOATS):
        return False
    if scales is None:
        return offsets is None and data.shape == (rows, columns) and data.dtype in _FLOATS
    if offsets is not None:
        return (
            data.dtype == np.uint32
            and scales.dtype == offsets.dtype in _FLOATS
            and data.shape in [(rows, columns * bits / 32) for bits in BITS]
            and scales.shape == offsets.shape in [(rows, columns / size) for size in GROUP_SIZES]
        )
    if data.dtype == np.int8:
        is_whole = data.shape == (rows, columns) and scales.shape == (rows,)
        return is_whole and scales.dtype == np.float16
    is_whole = data.shape == (rows, columns / 2) and scales.shape == (rows, columns / 32)
    return is_whole and data.dtype == scales.dtype == np.uint8


def floats_of(weight: Weight, columns: int, rows: list[int] | slice = slice(None)) -> Array:
    """Some rows of a matrix that `fits`, as float32."""
    data, scales, offsets = (None if array is None else array[rows] for array in weight[:3])
    assert data is not None
    if scales is None:
        return to_float32(data)
    if data.dtype == np.int8:
        scaled: Array = to_float32(data) * scales[:, None]
        return scaled
    with mx.stream(mx.cpu):
        codes = mx.array(data.view(np.uint32))
        if offsets is None:
            return np.array(mx.dequantize(codes, to_mlx(scales), mode="mxfp4", dtype=mx.float32))
        levels = mx.array(to_float32(scales)), mx.array(to_float32(offsets))
        return np.array(mx.dequantize(codes, *levels, *weight.grouping(columns)))
