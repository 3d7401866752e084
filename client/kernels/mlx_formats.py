"""The product for each weight format by MLX's own kernels, and the memory that it takes."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from deltafin.client.kernels.formats import FLOAT_FORMATS, INT4_OFFSET, PACKED, Weight
from deltafin.tiers.catalog.packed_rows import PackedRows, unpack_rows

Made = tuple[mx.array, int]
"""A lazy product, and the bytes of the temporaries in its graph."""

GROWTH = {"bf16": 2, "f16": 2, PACKED: 2, "fp8": 4, "int4": 1.5, "int8": 1.5}
"""A product's temporaries, for each byte of a plain unit. Others are at most copied to align."""


def is_mxfp8(form: Weight, columns: int) -> bool:
    """Whether it is the one kind of FP8 that MLX multiplies."""
    format, data, scales, _, _ = form
    if format != "fp8" or scales is None or scales.dtype != np.uint8:
        return False
    return scales.shape == (len(data), columns / 32)


def times_floats(x: mx.array, _: object, w: mx.array, *unused: None) -> Made:
    return x @ w.astype(mx.float32).swapaxes(-1, -2), 4 * w.size * (w.dtype != mx.float32)


def _times_packed(x: mx.array, _: Weight, *arrays: mx.array) -> Made:
    """Without our kernel, the host unpacks."""
    bits = unpack_rows(PackedRows(*map(np.asarray, arrays)), x.shape[-1])
    y, size = times_floats(x, None, mx.array(bits).view(mx.bfloat16))
    return y, size + bits.nbytes


def _times_affine(x: mx.array, form: Weight, *arrays: mx.array) -> Made:
    codes, scales, offsets = arrays
    return _affine(x, codes, scales, offsets, *form.grouping(x.shape[-1])), 0


def _times_fp4(x: mx.array, form: Weight, *arrays: mx.array) -> Made:
    return mx.quantized_matmul(x, arrays[0], arrays[1], mode=form.format), 0


def _times_fp8(x: mx.array, form: Weight, *arrays: mx.array) -> Made:
    codes, scales = arrays[:2]
    rows, columns = codes.shape
    if is_mxfp8(form, columns):
        return mx.quantized_matmul(x, codes.view(mx.uint32), scales, mode="mxfp8"), 0
    # MLX has no product for other blocks, so the unit is converted, as one of floats is.
    if scales.dtype == mx.uint8:
        scales = mx.maximum(scales.astype(mx.uint32) << 23, 0x400000).view(mx.float32)
    down, across = form.block_shifts(columns)
    by_row = mx.repeat(scales.astype(mx.float32), 1 << down, 0)[:rows]
    if by_row.shape[1] > 1 and columns % (1 << across):
        by_row = mx.repeat(by_row, 1 << across, 1)[:, :columns]
    values = mx.from_fp8(codes, mx.float32).reshape(*by_row.shape, -1) * by_row[..., None]
    return x @ values.reshape(rows, columns).T, 4 * (codes.size + by_row.size)


def _times_int4(x: mx.array, form: Weight, *arrays: mx.array) -> Made:
    codes, scales = arrays[0], arrays[1].astype(mx.float32)
    y = _affine(x, codes, scales, INT4_OFFSET * scales, *form.grouping(x.shape[-1]))
    return y, 2 * scales.nbytes


def _times_int8(x: mx.array, _: Weight, *arrays: mx.array) -> Made:
    codes, scale = arrays[0], arrays[1].astype(mx.float32)
    rows, columns = codes.shape
    group = next((size for size in (128, 64, 32) if columns % size == 0), None)
    if group is None:
        # MLX has no kernel for such a width, so the unit is converted, as one of floats is.
        y, size = times_floats(x, None, codes)
        return y * scale, size
    # MLX's 8-bit codes are unsigned. Flipping a sign bit adds 128, which the bias takes back.
    unsigned = codes.view(mx.uint32) ^ mx.array(0x80808080, mx.uint32)
    scale = mx.contiguous(mx.broadcast_to(scale[:, None], (rows, columns // group)))
    return _affine(x, unsigned, scale, -128 * scale, group, 8), codes.nbytes


def _affine(
    x: mx.array, codes: mx.array, scales: mx.array, offsets: mx.array, group: int, bits: int
) -> mx.array:
    # For rows of one group, an H100 gets a tensor-core kernel, which the check at load does not
    # reach, and which needs a header that MLX's wheels lack. And with groups of 128, CUDA's tiles
    # of float32 need more than the 48 KiB of shared memory that MLX asks for.
    while group == x.shape[-1] > 32 or (group > 64 and mx.cuda.is_available()):
        group //= 2
        # Repeating one column gives a broadcast view, which no CUDA kernel takes.
        scales, offsets = (mx.contiguous(mx.repeat(each, 2, 1)) for each in (scales, offsets))
    return mx.quantized_matmul(x, codes, scales, offsets, group_size=group, bits=bits)


PRODUCTS: dict[str, Callable[..., Made]] = {
    **dict.fromkeys(FLOAT_FORMATS, times_floats),
    PACKED: _times_packed,
    "affine": _times_affine,
    "mxfp4": _times_fp4,
    "nvfp4": _times_fp4,
    "fp8": _times_fp8,
    "int4": _times_int4,
    "int8": _times_int8,
}
"""Each takes the activations, the weight's form, and its data, scales and offsets."""
