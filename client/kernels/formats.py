"""The table of weight formats, and all that follows from it but the products.

A new format is a row of `FORMATS`, its product in mlx_formats.py, and its decoding in csrc.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.random import Generator

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.kernels.conversions import to_float32
from deltafin.tiers.catalog.int8 import SCALES
from deltafin.tiers.catalog.packed_rows import PackedRows, blank_rows, pack_rows, unpack_rows
from deltafin.tiers.catalog.quantized import (
    BITS,
    GROUP_SIZES,
    LEAST_BLOCK_COLUMNS,
    affine_groupings,
    block_shift,
)
from deltafin.tiers.catalog.units import Tensor

_FLOATS = {DTYPES["BF16"]: "bf16", DTYPES["F16"]: "f16", DTYPES["F32"]: "f32"}
_U8, _I8, _U32, _I32 = DTYPES["U8"], DTYPES["I8"], DTYPES["U32"], DTYPES["I32"]
_LEAST_SHIFT = LEAST_BLOCK_COLUMNS.bit_length() - 1
UNKNOWN = "unknown"
"""The format of a matrix that no row of the table finds. It never `fits`."""
INT4_OFFSET = -8
"""What INT4's code 0 stands for."""
PACKED = "packed"
"""BF16 in a packed unit. No checkpoint has it, so it has no naming and no layout to check."""


class Weight(NamedTuple):
    """A matrix [out, in]."""

    format: str
    """Its row of `FORMATS`, which says what the next three are."""
    data: Array
    scales: Array | None = None
    offsets: Array | None = None
    bias: Array | None = None
    """[out], added to the product."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self[1:] if array is not None)

    def grouping(self, columns: int) -> tuple[int, int]:
        """An affine matrix's group size and bits, which its arrays alone do not tell."""
        assert self.scales is not None
        return columns // self.scales.shape[1], 32 * self.data.shape[1] // columns

    def block_shifts(self, columns: int) -> tuple[int, int]:
        """A scale serves 2 to these powers of rows and of columns, if the matrix `fits`."""
        assert self.scales is not None
        down, across = map(block_shift, (len(self.data), columns), self.scales.shape)
        return down or 0, max(across or 0, _LEAST_SHIFT)


class Naming(NamedTuple):
    """How a checkpoint stores a linear layer: what follows the layer's name in each tensor's."""

    dtype: np.dtype[Any]
    """Of the data."""
    companions: tuple[str, ...] = ()
    """The scales, and then the offsets."""
    data: str = ".weight"
    bias: str = ".bias"
    as_bytes: bool = False
    """Whether the kernels take each row of the data as uint8."""
    bytes_per_scale: int = 0
    """Where only that tells two formats apart."""


class Format(NamedTuple):
    namings: list[Naming]
    layouts: Callable[[int, int], list[list[tuple[Any, ...]]]]
    """For rows and columns, each way that its arrays may be: a dtype and the sizes for each."""
    floats: Callable[..., Array]
    """Float32, from the columns and its arrays."""
    sample: Callable[..., Sequence[Array]]
    """Random arrays for the check at load, from a generator, rows, columns and `parameters`."""
    parameters: Callable[[Mapping[str, Any]], Iterable[tuple[Any, ...]]] = lambda config: [()]
    """For a config.json, the varieties that have kernels of their own."""
    by_row: int = 3
    """How many of its arrays have an entry for each row, or block of rows. The others serve all."""


def _stored(values: Array, dtype: np.dtype[Any]) -> Array:
    is_bf16 = dtype == DTYPES["BF16"]
    return (values.astype(np.float32).view(np.uint32) >> 16 if is_bf16 else values).astype(dtype)


def _float_format(dtype: np.dtype[Any]) -> Format:
    return Format(
        [Naming(dtype)],
        layouts=lambda m, k: [[(dtype, m, k)]],
        floats=lambda k, data: to_float32(data),
        sample=lambda random, m, k: [_stored(random.normal(0, 0.5, (m, k)), dtype)],
    )


def _dequantized(data: Array, *levels: Array, **options: Any) -> Array:
    with mx.stream(mx.cpu):
        arrays: Any = map(mx.array, (data.view(_U32), *levels))
        return np.array(mx.dequantize(*arrays, **options))


def _affine_floats(columns: int, data: Array, *levels: Array) -> Array:
    group, bits = Weight("affine", data, *levels).grouping(columns)
    return _dequantized(data, *map(to_float32, levels), group_size=group, bits=bits)


def _affine_sample(random: Generator, m: int, k: int, group: int, bits: int, dtype: str) -> Any:
    offsets = random.normal(0, 0.5, (m, k // group))
    levels = (_stored(each, DTYPES[dtype]) for each in (-offsets / (1 << bits - 1), offsets))
    return random.integers(0, 1 << 32, (m, k * bits // 32), _U32), *levels


def _fp8_layouts(m: int, k: int) -> list[list[tuple[Any, ...]]]:
    down = {-(-m >> shift) for shift in range(m.bit_length() + 1)}
    across = {-(-k >> _LEAST_SHIFT + shift) for shift in range(k.bit_length())}
    return [[(_U8, m, k), scales] for scales in product((*_FLOATS, _U8), down, across)]


def _fp8_floats(columns: int, data: Array, scales: Array) -> Array:
    _, shift = Weight("fp8", data, scales).block_shifts(columns)
    is_exponent = scales.dtype == _U8
    wide = np.ldexp(np.float32(1), scales - np.int32(127)) if is_exponent else to_float32(scales)
    with mx.stream(mx.cpu):
        values = np.array(mx.from_fp8(mx.array(data), mx.float32))
    values *= wide.repeat(1 << shift, 1)[:, :columns]
    return values


def _fp8_sample(random: Generator, m: int, k: int, down: int, across: int, dtype: str) -> Any:
    powers = random.uniform(-9, -6, (-(-m // down), -(-k // across)))
    scales = _stored(powers + 127 if dtype == "U8" else 2**powers, DTYPES[dtype])
    codes = random.integers(0, 256, (m, k), _U8)
    return np.where(codes & 127 == 127, codes - 127, codes), scales  # Those two are NaN.


def _int4_floats(columns: int, data: Array, scales: Array) -> Array:
    pairs = data.view(_U8)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*scales.shape, -1)
    values: Array = (codes + np.float32(INT4_OFFSET)) * to_float32(scales)[..., None]
    return values.reshape(-1, columns)


def _packed_sample(random: Generator, m: int, k: int) -> PackedRows:
    """With enough tiny weights that most rows have a miss, and some groups two."""
    values = random.normal(0, 0.5, (m, k)) * np.where(random.random((m, k)) < 0.02, 1e-9, 1)
    pack_rows(_stored(values, DTYPES["BF16"]), packed := blank_rows(m, k, m * k // 16 + 16))
    return packed


FORMATS = {name: _float_format(dtype) for dtype, name in _FLOATS.items()} | {
    PACKED: Format(
        [],
        layouts=lambda m, k: [],
        floats=lambda k, *arrays: to_float32(unpack_rows(PackedRows(*arrays), k)),
        sample=_packed_sample,
        by_row=2,
    ),
    # MLX's: a weight is its code times its group's scale, plus that group's offset.
    "affine": Format(
        [Naming(_U32, (".scales", ".biases"))],
        layouts=lambda m, k: [
            [(_U32, m, k * bits / 32), (dtype, m, k / group), (dtype, m, k / group)]
            for bits, group, dtype in product(BITS, GROUP_SIZES, _FLOATS)
        ],
        floats=_affine_floats,
        sample=_affine_sample,
        parameters=lambda config: [
            (*grouping, dtype) for grouping in affine_groupings(config) for dtype in ("BF16", "F16")
        ],
    ),
    # E4M3, with a scale for each block, row or tensor. As uint8, a scale is a power of two.
    "fp8": Format(
        [
            Naming(_U8, (".weight_scale_inv",)),  # DeepSeek's, which also multiplies
            Naming(_U8, (".weight_scale",)),  # compressed-tensors
            Naming(_U8, ("_scale_inv",), "", "_bias"),  # Experts that transformers fused
            Naming(_U32, (".scales",), as_bytes=True, bytes_per_scale=32),  # MLX's mxfp8
        ],
        layouts=_fp8_layouts,
        floats=_fp8_floats,
        sample=_fp8_sample,
        parameters=lambda config: [(1, 32, "U8"), (16, 128, "F32"), (1, 1 << 20, "BF16")],
    ),
    # compressed-tensors': as affine, where each offset is a multiple of its scale.
    "int4": Format(
        [Naming(_I32, (".weight_scale",), data) for data in (".weight_packed", ".weight")],
        layouts=lambda m, k: [
            [(_I32, m, k / 8), (dtype, m, k / group)]
            for group, dtype in product(GROUP_SIZES, _FLOATS)
        ],
        floats=_int4_floats,
        sample=lambda random, m, k, group, dtype: [
            random.integers(-1 << 31, 1 << 31, (m, k // 8), _I32),
            _stored(random.uniform(0.02, 0.1, (m, k // group)), DTYPES[dtype]),
        ],
        parameters=lambda config: [(32, "BF16"), (128, "F16")],
    ),
    # MLX's: floats of 4 bits, with one of 8 for each 16.
    "nvfp4": Format(
        [Naming(_U32, (".scales",), as_bytes=True, bytes_per_scale=8)],
        layouts=lambda m, k: [] if k % 32 else [[(_U8, m, k / 2), (_U8, m, k / 16)]],
        floats=lambda k, *arrays: _dequantized(*arrays, mode="nvfp4", dtype=mx.float32),
        sample=lambda random, m, k: [
            random.integers(0, 256, (m, k // 2), _U8),
            random.integers(0, 40, (m, k // 16), _U8),
        ],
    ),
    # Floats of 4 bits, with a power of two for each 32.
    "mxfp4": Format(
        [
            Naming(_U8, (".weight_scale",), ".weight_packed"),  # compressed-tensors
            Naming(_U8, ("_scales",), "_blocks", "_bias", as_bytes=True),  # gpt-oss
            Naming(_U32, (".scales",), as_bytes=True),  # MLX
        ],
        layouts=lambda m, k: [[(_U8, m, k / 2), (_U8, m, k / 32)]],
        floats=lambda k, *arrays: _dequantized(*arrays, mode="mxfp4", dtype=mx.float32),
        sample=lambda random, m, k: [
            random.integers(0, 256, (m, k // 2), _U8),
            random.integers(122, 126, (m, k // 32), _U8),
        ],
    ),
    # With a scale for each row.
    "int8": Format(
        [Naming(_I8, (f".weight{SCALES}",))],
        layouts=lambda m, k: [[(_I8, m, k), (np.float16, m)]],
        floats=lambda k, data, scales: to_float32(data) * scales[:, None],
        sample=lambda random, m, k: [
            random.integers(-127, 128, (m, k), _I8),
            random.uniform(0.002, 0.01, m).astype(np.float16),
        ],
    ),
}
FLOAT_FORMATS = tuple(_FLOATS.values())
_NAMINGS = [(name, naming) for name, row in FORMATS.items() for naming in row.namings]
_BY_DATA: dict[str, dict[np.dtype[Any], list[tuple[Any, ...]]]] = {}
"""The namings by the data's name and dtype, since a large model has thousands to search."""
for _name, _naming in _NAMINGS:
    _BY_DATA.setdefault(_naming.data, {}).setdefault(_naming.dtype, []).append((_name, *_naming))
COMPANIONS = tuple(end for _, naming in _NAMINGS for end in naming.companions)
"""How the names of scales and offsets end."""

Variety = tuple[Any, ...]
"""A format's name, and then its `parameters`."""


def varieties(formats: Container[str], config: Mapping[str, Any]) -> list[Variety]:
    rows = ((name, row) for name, row in FORMATS.items() if name in formats)
    return [(name, *each) for name, row in rows for each in row.parameters(config)]


def weight_in(tensors: Mapping[str, Array], name: str) -> Weight:
    """Views of the linear layer `name`. The first naming that matches decides its format."""
    get = tensors.get
    for end, namings in _BY_DATA.items():
        if (data := get(name + end)) is None:
            continue
        for format, _, companions, _, bias, as_bytes, per_scale in namings.get(data.dtype, ()):
            try:
                scales = tensors[name + companions[0]] if companions else None
                offsets = tensors[name + companions[1]] if len(companions) > 1 else None
            except KeyError:
                continue
            if per_scale and scales is not None and data.nbytes != per_scale * scales.size:
                continue
            if format == "fp8" and scales is not None and scales.ndim < 2:
                scales = scales.reshape(-1, 1)
            data = data.reshape(len(data), -1).view(_U8) if as_bytes else data
            return Weight(format, data, scales, offsets, get(name + bias))
    return Weight(UNKNOWN, tensors[f"{name}.weight"])


def float_weight(data: Array) -> Weight:
    """For a matrix that has no tensors but this one."""
    return Weight(_FLOATS.get(data.dtype, UNKNOWN), data)


def formats_among(tensors: Mapping[str, Array]) -> set[str]:
    """Those of the linear layers that a unit holds. A malformed one is for its user to refuse."""
    found = set()
    for name, end in product(tensors, _BY_DATA):
        with suppress(KeyError, TypeError, ValueError):
            if name.endswith(end):
                found.add(weight_in(tensors, name.removesuffix(end)).format)
    return found


def stand_in(tensor: Tensor) -> Array:
    """An array like the tensor, to check its form by. It takes the memory of one row."""
    return np.broadcast_to(np.zeros(tensor.shape[-1:], DTYPES[tensor.dtype]), tensor.shape)


def fits(weight: Weight, rows: int, columns: int) -> bool:
    """Whether the back ends can multiply by it as a matrix of that shape."""
    bias, row = weight.bias, FORMATS.get(weight.format)
    if row is None or (bias is not None and (bias.shape != (rows,) or bias.dtype not in _FLOATS)):
        return False
    return [(array.dtype, *array.shape) for array in _arrays(weight)] in row.layouts(rows, columns)


def floats_of(weight: Weight, columns: int, rows: list[int] | slice = slice(None)) -> Array:
    """Some rows of a matrix that `fits`, as float32."""
    format, arrays = FORMATS[weight.format], _arrays(weight)
    chosen = [_by_row(array, len(weight.data))[rows] for array in arrays[: format.by_row]]
    return format.floats(columns, *chosen, *arrays[format.by_row :])


def rows_of(weight: Weight, start: int, stop: int) -> Weight:
    """Views of some rows of a checkpoint's matrix. Raises ValueError if that would cut a block."""
    total = len(weight.data)

    def part(array: Array | None) -> Array | None:
        if array is None:
            return None
        shift = block_shift(total, len(array)) or 0
        first, last = start >> shift, stop - 1 >> shift
        if first < last and start % (1 << shift):
            raise ValueError(f"row {start} lies inside a block of {1 << shift}")
        return array[first : last + 1]

    arrays: Any = map(part, weight[1:])
    return Weight(weight.format, *arrays)


def _by_row(array: Array, rows: int) -> Array:
    shift = block_shift(rows, len(array))
    return array[np.arange(rows) >> shift] if shift else array


def _arrays(weight: Weight) -> list[Array]:
    return [array for array in (weight.data, weight.scales, weight.offsets) if array is not None]
