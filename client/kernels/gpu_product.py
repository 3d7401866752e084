"""A few float32 rows times matrices that lie in several slots, in one launch.

MLX's own product would take a launch for each slot, and make a float32 copy of BF16 first.
Metal and CUDA compile the same text, apart from the few lines of their dialects.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from deltafin.client.kernels import cuda
from deltafin.client.kernels.check import TOLERANCE
from deltafin.client.kernels.formats import FORMATS, Weight, floats_of

MOST_ROWS = 16
"""Beyond, reading the matrix again for each tile of rows costs more than converting it once."""
BUFFERS = 28
"""Metal binds 31: these, the activations, the tasks and the output."""
LANES, GROUPS, OUTS, TILE = 32, 4, 4, 4

METAL = """
const int lane = thread_position_in_grid.x, group = thread_position_in_grid.y;
const int index = thread_position_in_grid.z;
#define DEVICE device
#define SUM_LANES(value) value = simd_sum(value)
#define FLOAT(bits) as_type<float>((uint)(bits))
#define HALF(bits) (float)as_type<half>((ushort)(bits))
"""

CUDA = """
const int lane = threadIdx.x, group = blockIdx.y * blockDim.y + threadIdx.y;
const int index = blockIdx.z;
#define DEVICE
#define SUM_LANES(value) for (int by = 16; by; by /= 2) value += __shfl_xor_sync(~0u, value, by)
#define FLOAT(bits) __uint_as_float(bits)
"""
CUDA_HALF = """__device__ float HALF(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}"""

# Each gives the STEP weights that start at the element `at`. A slot promises little alignment,
# so nothing wider than a word is read at once.
_HALVES = "((const DEVICE unsigned short*)data)[at + s]"
DECODERS = {
    "bf16": f"EACH(s, STEP) weights[o][s] = FLOAT((unsigned){_HALVES} << 16);",
    "f16": f"EACH(s, STEP) weights[o][s] = HALF({_HALVES});",
    "int8": "EACH(s, STEP) weights[o][s] = (float)((int)(data[at + s] ^ 128) - 128);",
    # A code's bits, moved into a float16, stand for 2^-14 of its value.
    "mxfp4": """
        const unsigned codes = ((const DEVICE unsigned*)data)[at / 8], power = scales[at / 32];
        const float scale = FLOAT(power ? power << 23 : 0x400000u) * 16384.0f;
        EACH(s, STEP) {
            const unsigned code = codes >> 4 * s;
            weights[o][s] = HALF((code & 7) << 9 | (code & 8) << 12) * scale;
        }""",
}
_ROW_SCALE = {"int8": " * HALF(((const DEVICE unsigned short*)scales)[first + o])"}

# The lanes of a group share the columns, and make OUTS outputs for ROWS rows. A tile that
# overhangs repeats its first row.
BODY = """
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; index++)
const auto task = tasks + index * FIELDS;
const int outs = task[4], rows = task[6], columns = task[8], width = task[9];
const int first = group * OUTS;
if (first >= outs) return;
const DEVICE unsigned char* data = BUFFER(task[0]) + task[1];
const DEVICE unsigned char* scales = BUFFER(task[2]) + task[3];
const auto own_x = x + (size_t)task[5] * columns;
float sums[ROWS][OUTS], weights[OUTS][STEP];
EACH(r, ROWS) EACH(o, OUTS) sums[r][o] = 0.0f;
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    EACH(o, OUTS) {
        const unsigned at = (unsigned)(first + (first + o < outs ? o : 0)) * columns + column;
        DECODE
    }
    EACH(r, ROWS) EACH(s, STEP) {
        const float value = own_x[(r < rows ? r : 0) * columns + column + s];
        EACH(o, OUTS) sums[r][o] = fma(value, weights[o][s], sums[r][o]);
    }
}
EACH(r, ROWS) EACH(o, OUTS) {
    SUM_LANES(sums[r][o]);
    if (lane == 0 && r < rows && first + o < outs)
        y[task[7] + r * width + first + o] = sums[r][o] ROW_SCALE;
}
"""

Task = tuple[int, ...]
"""One matrix and some rows: the buffer and offset of its data, the same of its scales, its own
rows, the first row of activations and their count, and where the first output goes."""
FIELDS = 10  # A task, then the columns and the output's width. Metal copies under 8 elements.
Launch = Callable[[mx.array, tuple[int, ...]], mx.array]
"""From activations to an output of the given shape."""


class _Variant(NamedTuple):
    """What is compiled separately. All variants of one `step` give a row the same bits."""

    format: str
    rows: int
    step: int


def tiles(task: Task, width: int) -> list[Task]:
    """The same work, with at most a tile of rows in each task."""
    *matrix, first, rows, out = task
    cuts = range(0, rows, TILE)
    return [(*matrix, first + n, min(TILE, rows - n), out + n * width) for n in cuts]


def _compile(variant: _Variant) -> Callable[..., Any]:
    names = [f"buffer{number}" for number in range(BUFFERS)]
    choices = "".join(f"n == {number} ? {name} : " for number, name in enumerate(names[:-1]))
    sizes = f"ROWS = {variant.rows}, STEP = {variant.step}, {LANES=}, {OUTS=}, {FIELDS=}"
    start = f"enum {{ {sizes} }};\n#define BUFFER(n) ({choices}{names[-1]})\n"
    body = BODY.replace("DECODE", DECODERS[variant.format])
    body = body.replace(" ROW_SCALE", _ROW_SCALE.get(variant.format, ""))
    name = "deltafin_product_{}_{}_{}".format(*variant)
    if mx.metal.is_available():
        make: Callable[..., Callable[..., Any]] = mx.fast.metal_kernel  # type: ignore[assignment]
        return make(name, ["x", "tasks", *names], ["y"], start + METAL + body)
    buffers = "".join(f"const unsigned char* {name}, " for name in names)
    parameters = f"const float* x, const int* tasks, {buffers}float* y"
    kernel = cuda.kernel(name, parameters, start + CUDA + body, CUDA_HALF)
    return functools.partial(kernel, scalars=[])


class GpuProduct:
    """Each variant is compared with float64 before its first use, and one fault ends them all."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._kernels: dict[_Variant, Callable[..., Any]] = {}
        self._is_sound = True

    def takes(self, format: str, columns: int, rows: int) -> bool:
        """Whether `launch` may be asked for tasks of up to so many rows."""
        if not (self._is_sound and format in DECODERS and 0 < rows <= MOST_ROWS):
            return False
        variant = _variant(format, columns, rows)
        if variant not in self._kernels and (fault := self._fault(variant)):
            self._is_sound = False
            self._warn(
                f"The GPU's kernel for {format} weights is not used, because {fault}. "
                "MLX's slower product takes over: please report it."
            )
        return self._is_sound

    def launch(
        self, format: str, columns: int, width: int, buffers: Sequence[mx.array], tasks: list[Task]
    ) -> Launch:
        """`buffers` are bytes, at most BUFFERS of them, and each task has at most a tile."""
        table = np.empty((len(tasks), FIELDS), np.int32)
        table[:, :-2], table[:, -2:] = tasks, (columns, width)
        outs, rows = table[:, 4:7:2].max(axis=0).tolist()
        kernel = self._kernels[_variant(format, columns, rows)]
        inputs = [mx.array(table), *buffers, *[buffers[0]] * (BUFFERS - len(buffers))]
        # Whole threadgroups, in which each line of 32 threads is one SIMD group or warp.
        grid = LANES, -(-outs // (OUTS * GROUPS)) * GROUPS, len(tasks)

        def run(x: mx.array, shape: tuple[int, ...]) -> mx.array:
            y: mx.array = kernel(
                inputs=[x, *inputs],
                grid=grid,
                threadgroup=(LANES, GROUPS, 1),
                output_shapes=[shape],
                output_dtypes=[mx.float32],
            )[0]
            return y

        return run

    def _fault(self, variant: _Variant) -> str | None:
        """Every tile overhangs here, and each array starts at an odd place of its own buffer."""
        format, rows = variant.format, 2 * variant.rows - 1
        random, outs = np.random.default_rng(0), (37, 6)
        columns = 9 * 32 if format == "mxfp4" else 67 * variant.step
        x = random.standard_normal((rows, columns), np.float32)
        weights = [Weight(format, *FORMATS[format].sample(random, n, columns)) for n in outs]
        arrays = [
            (each.data, each.data if each.scales is None else each.scales) for each in weights
        ]
        filled = [bytes(8) + array.tobytes() for pair in arrays for array in pair]
        # From the last buffers, so that every one of them has to be bound.
        buffers = [mx.array(np.frombuffer(each, np.uint8)) for each in filled] * (BUFFERS // 4)
        last, width = BUFFERS - 4, sum(outs)
        tasks = tiles((last, 8, last + 1, 8, outs[0], 0, rows, 0), width)
        tasks += tiles((2, 8, 3, 8, outs[1], 0, rows, outs[0]), width)
        try:
            self._kernels[variant] = _compile(variant)
            launch = self.launch(format, columns, width, buffers, tasks)
            got = np.array(launch(mx.array(x), (rows, width)))
        except (RuntimeError, TypeError, ValueError) as error:
            return f"it failed with {error}"
        matrix = np.concatenate([floats_of(weight, columns) for weight in weights])
        expected = x.astype(np.float64) @ matrix.T
        error_share = np.abs(got - expected).max() / np.abs(expected).max()
        return None if error_share <= TOLERANCE else f"it is off by {error_share:.1e}"


def _variant(format: str, columns: int, rows: int) -> _Variant:
    step = 8 if format == "mxfp4" else 1 if columns % 4 else 4
    return _Variant(format, 1 if rows == 1 else TILE, step)
