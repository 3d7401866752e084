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
from deltafin.client.kernels.formats import FORMATS, PACKED, Weight, floats_of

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
    # Four weights at a time: `highs` has their high bytes, as `lows` has the others.
    PACKED: """
        const unsigned even = (lows[o] & 0x00ff00ffu) | (highs[o] << 8 & 0xff00ff00u);
        const unsigned odd = (lows[o] >> 8 & 0x00ff00ffu) | (highs[o] & 0xff00ff00u);
        EACH(s, STEP) {
            const int place = STEP == 4 ? s : column & 3;
            const unsigned pair = place & 1 ? odd : even;
            weights[o][s] = FLOAT(place & 2 ? pair & 0xffff0000u : pair << 16);
        }""",
}
# Every lane walks through all of a row's misses, which are few. It never leaves the side list.
PACKED_START = """
const DEVICE unsigned* side = (const DEVICE unsigned*)(scales + task[5]);
const int word = (lane * STEP >> 2 & 1) | (lane * STEP >> 3 & 2), is_late = lane * STEP >> 3 & 1;
const DEVICE unsigned* words = (const DEVICE unsigned*)data + word;
unsigned starts[OUTS], bases[OUTS], nexts[OUTS], ends[OUTS], misses[OUTS], soonest = 0;
unsigned lows[OUTS], highs[OUTS], next_lows[OUTS], next_codes[OUTS];
#define NEXT_MISS(o) (nexts[o] < ends[o] ? side[nexts[o]++] : ~0u)
#define FETCH(column) if (column < columns) EACH(o, OUTS) { \\
    const DEVICE unsigned* own = words + (starts[o] + (unsigned)(column) / 32 * 12); \\
    next_lows[o] = own[4 * is_late], next_codes[o] = own[8]; \\
}
EACH(o, OUTS) {
    const DEVICE unsigned* entry = (const DEVICE unsigned*)scales + 2 * ROW(o);
    starts[o] = ROW(o) * ((columns + 31) / 32) * 12, bases[o] = (entry[1] & 127) * 0x01010101u;
    nexts[o] = entry[0], ends[o] = entry[0] + (entry[1] >> 8);
    if (ends[o] > (unsigned)task[6]) ends[o] = task[6];
    misses[o] = NEXT_MISS(o);
}
FETCH(lane * STEP)
"""
# A step's words are fetched a step early: the compiler moves no load across the search for misses.
PACKED_LOAD = """
EACH(o, OUTS) {
    const unsigned codes = next_codes[o] >> 4 * is_late;
    highs[o] = ((codes & 0x07070707u) + bases[o]) | (codes & 0x08080808u) << 4;
    lows[o] = next_lows[o];
}
FETCH(column + LANES * STEP)
const unsigned beyond = (unsigned)(column + STEP) << 8;
if (soonest < beyond) {
    soonest = ~0u;
    EACH(o, OUTS) {
        for (; misses[o] < beyond; misses[o] = NEXT_MISS(o)) {
            const unsigned bit = misses[o] >> 5 & 24;
            if (misses[o] >> 8 >= (unsigned)column)
                highs[o] = (highs[o] & ~(255u << bit)) | (misses[o] & 255) << bit;
        }
        if (misses[o] < soonest) soonest = misses[o];
    }
}
"""
_ROW_SCALE = {"int8": " * HALF(((const DEVICE unsigned short*)scales)[first + o])"}

# The lanes of a group share the columns, and make OUTS outputs for ROWS rows. A tile that
# overhangs repeats its first row.
HEAD = """
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; index++)
#define ROW(o) (unsigned)(first + (first + o < outs ? o : 0))
const auto task = tasks + index * FIELDS;
const int outs = task[4], rows = task[8], columns = task[10], width = task[11];
const int first = group * OUTS;
if (first >= outs) return;
const DEVICE unsigned char* data = BUFFER(task[0]) + task[1];
const DEVICE unsigned char* scales = BUFFER(task[2]) + task[3];
float weights[OUTS][STEP];
"""
BODY = """
const auto own_x = x + (size_t)task[7] * columns;
float sums[ROWS][OUTS];
EACH(r, ROWS) EACH(o, OUTS) sums[r][o] = 0.0f;
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    DECODE
    EACH(r, ROWS) EACH(s, STEP) {
        const float value = own_x[(r < rows ? r : 0) * columns + column + s];
        EACH(o, OUTS) sums[r][o] = fma(value, weights[o][s], sums[r][o]);
    }
}
EACH(r, ROWS) EACH(o, OUTS) {
    SUM_LANES(sums[r][o]);
    if (lane == 0 && r < rows && first + o < outs)
        y[task[9] + r * width + first + o] = sums[r][o] ROW_SCALE;
}
"""
# In place of BODY, for more rows than it takes: the output is the matrix itself.
WIDENING = """
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    DECODE
    EACH(o, OUTS) EACH(s, STEP)
        if (first + o < outs) y[(size_t)(first + o) * columns + column + s] = weights[o][s];
}
"""

Task = tuple[int, ...]
"""One matrix and some rows: the buffer and offset of its data, the same of its scales, its own
rows, how far its side list is from its scales and that list's length, the first row of
activations and their count, and where the first output goes."""
FIELDS = 12  # A task, then the columns and the output's width. Metal copies under 8 elements.
Launch = Callable[[mx.array, tuple[int, ...]], mx.array]
"""From activations to an output of the given shape."""


class _Variant(NamedTuple):
    """What is compiled separately. All variants of one `step` give a row the same bits."""

    format: str
    rows: int
    """0 for the kernel that only widens the matrix."""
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
    at = "" if variant.format == PACKED else "const unsigned at = ROW(o) * columns + column;"
    decode = f"EACH(o, OUTS) {{ {at} {DECODERS[variant.format]} }}"
    before, load = (PACKED_START, PACKED_LOAD) if variant.format == PACKED else ("", "")
    body = HEAD + before + (BODY if variant.rows else WIDENING).replace("DECODE", load + decode)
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
        is_known = format in DECODERS and 0 < rows <= MOST_ROWS
        return is_known and self._is_checked(_variant(format, columns, rows))

    def widens(self, format: str, columns: int) -> bool:
        """Whether `launch` may be asked for one task of no rows, which gives its matrix."""
        return self._is_checked(_variant(format, columns, 0))

    def _is_checked(self, variant: _Variant) -> bool:
        if self._is_sound and variant not in self._kernels and (fault := self._fault(variant)):
            self._is_sound = False
            self._warn(
                f"The GPU's kernel for {variant.format} weights is not used, because {fault}. "
                "MLX's slower product takes over: please report it."
            )
        return self._is_sound

    def launch(
        self, format: str, columns: int, width: int, buffers: Sequence[mx.array], tasks: list[Task]
    ) -> Launch:
        """`buffers` are bytes, at most BUFFERS of them, and each task has at most a tile."""
        table = np.empty((len(tasks), FIELDS), np.int32)
        table[:, :-2], table[:, -2:] = tasks, (columns, width)
        outs, rows = table[:, 4:9:4].max(axis=0).tolist()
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
        format, rows = variant.format, max(0, 2 * variant.rows - 1)
        random, outs = np.random.default_rng(0), (37, 6)
        columns = 9 * 32 if format == "mxfp4" else 67 * variant.step
        x = random.standard_normal((rows or 1, columns), np.float32)
        weights = [Weight(format, *FORMATS[format].sample(random, n, columns)) for n in outs]
        filled, matrices = [], []
        # From the last buffers, so that every one of them has to be bound.
        for weight, number in zip(weights, (BUFFERS - 4, 2), strict=True):
            data, scales, side = (b"" if each is None else each.tobytes() for each in weight[1:4])
            filled += [bytes(8) + data, bytes(8) + scales + side]
            matrices.append(
                (number, 8, number + 1, 8, len(weight.data), len(scales), len(side) // 4)
            )
        buffers = [mx.array(np.frombuffer(each, np.uint8)) for each in filled] * (BUFFERS // 4)
        matrix, width = np.concatenate([floats_of(each, columns) for each in weights]), sum(outs)
        tasks = tiles((*matrices[0], 0, rows, 0), width)
        tasks += tiles((*matrices[1], 0, rows, outs[0]), width)
        expected = x.astype(np.float64) @ matrix.T if rows else matrix[: outs[0]]
        try:
            self._kernels[variant] = _compile(variant)
            launch = self.launch(
                format, columns, width, buffers, tasks or [(*matrices[0], 0, 0, 0)]
            )
            got = np.array(launch(mx.array(x), expected.shape))
        except (RuntimeError, TypeError, ValueError) as error:
            return f"it failed with {error}"
        error_share = np.abs(got - expected).max() / np.abs(expected).max()
        return None if error_share <= TOLERANCE else f"it is off by {error_share:.1e}"


def _variant(format: str, columns: int, rows: int) -> _Variant:
    step = 8 if format == "mxfp4" else 1 if columns % 4 else 4
    return _Variant(format, rows if rows <= 1 else TILE, step)
