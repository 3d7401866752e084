"""A few float32 rows times a BF16, F16 or int8 matrix, without the float32 copy that MLX makes.

Metal and CUDA compile the same text, apart from the few lines of their dialects.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from deltafin.client.kernels import cuda
from deltafin.client.kernels.check import TOLERANCE

MOST_ROWS = 16
"""Beyond, reading the matrix again for each tile of rows costs more than converting it once."""
LANES, GROUPS, OUTS = 32, 4, 4

METAL = """
const int lane = thread_position_in_grid.x, group = thread_position_in_grid.y;
const int tile = thread_position_in_grid.z;
const int rows = x_shape[x_ndim - 2], outs = w_shape[w_ndim - 2], columns = w_shape[w_ndim - 1];
#define SUM_LANES(value) value = simd_sum(value)
"""

CUDA = """
const int lane = threadIdx.x, group = blockIdx.y * blockDim.y + threadIdx.y;
const int tile = blockIdx.z;
#define SUM_LANES(value) for (int by = 16; by; by /= 2) value += __shfl_xor_sync(~0u, value, by)
"""
CUDA_PARAMETERS = "const float* x, const Element* w, float* y, int rows, int outs, int columns"
_HALF = "struct Element {{ unsigned short bits; __device__ operator float() const {{ {} }} }};"
_ELEMENTS = {
    "bf16": _HALF.format("return __uint_as_float((unsigned)bits << 16);"),
    "f16": _HALF.format('float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(bits)); return f;'),
    "int8": "using Element = signed char;",
}

# The lanes of a group share the columns, and make OUTS outputs for ROWS rows. Elements are read
# one by one, since a slot promises little alignment. A tile that overhangs repeats its first row.
BODY = """
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; index++)
const int tiles = (rows + ROWS - 1) / ROWS, batch = tile / tiles;
const int row = tile % tiles * ROWS, first = group * OUTS;
if (first >= outs) return;
const auto own_x = x + ((size_t)batch * rows + row) * columns;
const auto own_w = w + ((size_t)batch * outs + first) * columns;
const auto own_y = y + ((size_t)batch * rows + row) * outs + first;
float sums[ROWS][OUTS], weights[OUTS][STEP];
EACH(r, ROWS) EACH(o, OUTS) sums[r][o] = 0.0f;
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    EACH(o, OUTS) EACH(s, STEP) {
        weights[o][s] = (float)own_w[(first + o < outs ? o : 0) * columns + column + s];
    }
    EACH(r, ROWS) EACH(s, STEP) {
        const float value = own_x[(row + r < rows ? r : 0) * columns + column + s];
        EACH(o, OUTS) sums[r][o] = fma(value, weights[o][s], sums[r][o]);
    }
}
EACH(r, ROWS) EACH(o, OUTS) {
    SUM_LANES(sums[r][o]);
    if (lane == 0 && row + r < rows && first + o < outs) own_y[r * outs + o] = sums[r][o];
}
"""


class _Variant(NamedTuple):
    """What is compiled separately. All variants of one `step` give a row the same bits."""

    format: str
    rows: int
    step: int


def _compile(variant: _Variant) -> Callable[..., Any]:
    sizes = f"enum {{ ROWS = {variant.rows}, STEP = {variant.step}, {LANES=}, {OUTS=} }};"
    name = f"deltafin_product_{variant.rows}_{variant.step}"
    if mx.metal.is_available():
        kernel: Any = mx.fast.metal_kernel(name, ["x", "w"], ["y"], sizes + METAL + BODY)
        return lambda scalars, **arguments: kernel(**arguments)
    return cuda.kernel(name, CUDA_PARAMETERS, sizes + CUDA + BODY, _ELEMENTS[variant.format])


class GpuProduct:
    """Each variant is compared with float64 before its first use, and one fault ends them all."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._kernels: dict[_Variant, Callable[..., Any]] = {}
        self._is_sound = True

    def __call__(self, x: mx.array, w: mx.array, format: str) -> mx.array | None:
        """[n, rows, in] times [n, out, in], where an n of 1 may be left out. None if MLX should."""
        rows, columns = x.shape[-2:]
        is_paired = x.size * w.shape[-2] == w.size * rows and w.shape[-1] == columns
        is_known = x.dtype == mx.float32 and format in _ELEMENTS
        if not (self._is_sound and is_paired and is_known and 0 < rows <= MOST_ROWS):
            return None
        variant = _Variant(format, 1 if rows == 1 else 4, 1 if columns % 4 else 4)
        if variant not in self._kernels and (fault := self._fault(variant, w.dtype)):
            self._is_sound = False
            self._warn(
                f"The GPU's kernel for {format} weights is not used, because {fault}. "
                "MLX's slower product takes over: please report it."
            )
            return None
        return self._run(variant, x, w)

    def _run(self, variant: _Variant, x: mx.array, w: mx.array) -> mx.array:
        (rows, columns), outs = x.shape[-2:], w.shape[-2]
        tiles = w.size // (outs * columns) * -(-rows // variant.rows)
        y: mx.array = self._kernels[variant](
            inputs=[x, w],
            scalars=[rows, outs, columns],
            # Whole threadgroups, in which each line of 32 threads is one SIMD group or warp.
            grid=(LANES, -(-outs // (OUTS * GROUPS)) * GROUPS, tiles),
            threadgroup=(LANES, GROUPS, 1),
            output_shapes=[(*x.shape[:-1], outs)],
            output_dtypes=[mx.float32],
        )[0]
        return y

    def _fault(self, variant: _Variant, dtype: mx.Dtype) -> str | None:
        """Every tile overhangs here, and the matrix starts at an odd place, as in a slot."""
        random, shape = np.random.default_rng(0), (2, 37, 67 * variant.step)
        x = random.standard_normal((2, 2 * variant.rows - 1, shape[-1]), np.float32)
        values = random.uniform(-127, 127, 4 + np.prod(shape)).astype(np.float32)
        try:
            self._kernels[variant] = _compile(variant)
            w = mx.array(values).astype(dtype)[4:].reshape(shape)
            got = np.array(self._run(variant, mx.array(x), w))
        except (RuntimeError, TypeError, ValueError) as error:
            return f"it failed with {error}"
        expected = x.astype(np.float64) @ np.array(w.astype(mx.float32)).swapaxes(1, 2)
        error_share = np.abs(got - expected).max() / np.abs(expected).max()
        return None if error_share <= TOLERANCE else f"it is off by {error_share:.1e}"
