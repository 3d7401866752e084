"""A few float32 rows times matrices that lie in several slots, in one launch.

MLX's own product would take a launch for each slot, and make a float32 copy of BF16 first.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.kernels import cuda
from deltafin.client.kernels.check import TOLERANCE
from deltafin.client.kernels.formats import FORMATS, PACKED, Weight, floats_of
from deltafin.client.kernels.gpu_text import (
    BUFFER_NAMES,
    BUFFERS,
    CUDA,
    CUDA_FUNCTIONS,
    DECODERS,
    FIELDS,
    LANES,
    METAL,
    OUTS,
    SCALE_TYPES,
    Variant,
)

MOST_ROWS = 16
"""Beyond, reading the matrix again for each tile of rows costs more than converting it once."""
GROUPS, TILE = 4, 4
WIDENED = PACKED, "fp8"
"""The formats that have no product in MLX. For more rows, our kernel makes floats of them."""

Task = tuple[int, ...]
"""One matrix and some rows: the buffer and offset of its data, the same of its scales, its own
rows, how far its side list is from its scales and that list's length (or its `block_fields`), the
first row of activations and their count, and where the first output goes."""
Launch = Callable[[mx.array, tuple[int, ...]], mx.array]
"""From activations to an output of the given shape."""


def tiles(task: Task, width: int) -> list[Task]:
    """The same work, with at most a tile of rows in each task."""
    *matrix, first, rows, out = task
    cuts = range(0, rows, TILE)
    return [(*matrix, first + n, min(TILE, rows - n), out + n * width) for n in cuts]


def block_fields(weight: Weight, columns: int) -> tuple[int, int]:
    """The size of its blocks with the type of their scales, and the blocks in a row."""
    if weight.format not in ("fp8", "int4") or weight.scales is None:
        return 0, 0
    (down, across), kind = weight.block_shifts(columns), SCALE_TYPES.index(weight.scales.dtype.name)
    return down | across << 8 | kind << 16, weight.scales.shape[1]


def _compile(variant: Variant) -> Callable[..., Any]:
    name = f"deltafin_product_{variant.name}"
    if mx.metal.is_available():
        make: Callable[..., Callable[..., Any]] = mx.fast.metal_kernel  # type: ignore[assignment]
        return make(name, ["x", "tasks", *BUFFER_NAMES], ["y"], variant.text(METAL))
    buffers = "".join(f"const unsigned char* {name}, " for name in BUFFER_NAMES)
    parameters = f"const float* x, const int* tasks, {buffers}float* y"
    kernel = cuda.kernel(name, parameters, variant.text(CUDA), CUDA_FUNCTIONS)
    return functools.partial(kernel, scalars=[])


class GpuProduct:
    """Each variant is compared with float64 before its first use, and one fault ends them all."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._kernels: dict[Variant, Callable[..., Any]] = {}
        self._is_sound = True

    @classmethod
    def faults(cls) -> dict[str, str | None]:
        """Of every variant that any model can need, by name."""
        needs = [*itertools.product(DECODERS, (1, TILE)), *((format, 0) for format in WIDENED)]
        variants = (Variant(*need, step) for need in needs for step in DECODERS[need[0]].steps)
        return {each.name: cls(lambda _: None)._fault(each) for each in variants}

    def takes(self, format: str, columns: int, rows: int) -> bool:
        """Whether `launch` may be asked for tasks of up to so many rows."""
        is_known = format in DECODERS and 0 < rows <= MOST_ROWS
        return is_known and self._is_checked(_variant(format, columns, rows))

    def widens(self, format: str, columns: int) -> bool:
        """Whether `launch` may be asked for one task of no rows, which gives its matrix."""
        return format in WIDENED and self._is_checked(_variant(format, columns, 0))

    def _is_checked(self, variant: Variant) -> bool:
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

    def _fault(self, variant: Variant) -> str | None:
        try:
            self._kernels[variant] = _compile(variant)
            varieties = FORMATS[variant.format].parameters({})
            error_share = np.max([self._error_share(variant, each) for each in varieties])
        except (RuntimeError, TypeError, ValueError) as error:
            return f"it failed with {error}"
        return None if error_share <= TOLERANCE else f"it is off by {error_share:.1e}"

    def _error_share(self, variant: Variant, parameters: tuple[Any, ...]) -> float:
        """Every tile overhangs here, and each array starts at an odd place of its own buffer."""
        format, rows = variant.format, max(0, 2 * variant.rows - 1)
        random, outs = np.random.default_rng(0), (37, 6)
        columns = 67 * variant.step if 1 in DECODERS[format].steps else 3 * 128
        x = random.standard_normal((rows or 1, columns), np.float32)
        sample = FORMATS[format].sample
        weights = [Weight(format, *sample(random, n, columns, *parameters)) for n in outs]
        filled, matrices = [], []
        # From the last buffers, so that every one of them has to be bound.
        for weight, number in zip(weights, (BUFFERS - 4, 2), strict=True):
            data, scales, side = (b"" if each is None else each.tobytes() for each in weight[1:4])
            filled += [bytes(8) + data, bytes(8) + scales + side]
            own = (len(scales), len(side) // 4) if side else block_fields(weight, columns)
            matrices.append((number, 8, number + 1, 8, len(weight.data), *own))
        buffers = [mx.array(np.frombuffer(each, np.uint8)) for each in filled] * (BUFFERS // 4)
        matrix, width = np.concatenate([floats_of(each, columns) for each in weights]), sum(outs)
        tasks = tiles((*matrices[0], 0, rows, 0), width)
        tasks += tiles((*matrices[1], 0, rows, outs[0]), width)
        expected = x.astype(np.float64) @ matrix.T if rows else matrix[: outs[0]]
        launch = self.launch(format, columns, width, buffers, tasks or [(*matrices[0], 0, 0, 0)])
        got = np.array(launch(mx.array(x), expected.shape))
        return float(np.abs(got - expected).max() / np.abs(expected).max())


def _variant(format: str, columns: int, rows: int) -> Variant:
    *others, last = DECODERS[format].steps
    step = next((step for step in others if columns % step == 0), last)
    return Variant(format, rows if rows <= 1 else TILE, step)
