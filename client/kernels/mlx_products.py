"""Products in MLX with weights in slots: few rows by our kernel, and the rest by MLX's own."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import mlx.core as mx

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels.backend import ExpertWork, Piece, PlacedWeight
from deltafin.client.kernels.formats import PACKED, Weight
from deltafin.client.kernels.gpu_product import (
    MOST_ROWS,
    WIDENED,
    GpuProduct,
    Launch,
    Task,
    block_fields,
    tiles,
)
from deltafin.client.kernels.gpu_text import BUFFERS
from deltafin.client.kernels.mlx_formats import GROWTH, PRODUCTS, is_mxfp8, times_floats

Adopt = Callable[[Array], mx.array | None]
Step = Callable[[mx.array], mx.array]

DEVICE_ALIGNMENT = 128
"""Of an array that MLX's CUDA kernels are given, some of which assume wide loads."""
METAL_ALIGNMENT = 16
"""Its kernels for 6 to 16 rows load this much at once. A shard's tensors may start at any 8."""
_READ_AS_STORED = ("f32", "affine", "mxfp4", "nvfp4", "fp8", "int4")
_IN_WORDS = ("mxfp4", "nvfp4", "int4")
_DTYPES = {"uint16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
_DTYPES |= {"uint8": mx.uint8, "uint32": mx.uint32, "int8": mx.int8}
_FLOAT_FORMATS = {mx.bfloat16: "bf16", mx.float16: "f16", mx.float32: "f32"}


@dataclass(eq=False)
class Table:
    pieces: list[Piece]
    """In the order of their rows."""
    is_in_place: bool
    steps: dict[int, list[tuple[int, Step]]] = field(default_factory=dict)
    """By the count of activations' rows, each step with the first output that it makes."""


@dataclass(eq=False, slots=True)
class Prepared:
    """A `PlacedWeight`, with what every use would have to work out again."""

    form: Weight
    columns: int
    places: list[tuple[int, int] | None]
    rows: int
    data: tuple[int, int]
    scales: tuple[int, int]
    """The place of its data, if it has none."""
    side: tuple[int, int, int] | None
    """If it is packed, the place and the length of its side list."""
    blocks: tuple[int, int]
    is_plain: bool
    """Whether our kernel can read it."""


def prepare(weight: PlacedWeight) -> Prepared:
    form, (data, scales, offsets, _) = weight.form, weight.places
    assert data
    # An extent starts at a multiple of 8 in every tier, so this is the same in all of them.
    is_plain = form.bias is None and not (form.format == "mxfp4" and data[1] % 4)
    side = None
    if form.format == PACKED and offsets and form.offsets is not None:
        side = *offsets, len(form.offsets)
    blocks = block_fields(form, weight.columns)
    return Prepared(*weight, len(form.data), data, scales or data, side, blocks, is_plain)


class _Located(NamedTuple):
    """A unit for our kernel: its buffers, and for each extent the buffer and the start there."""

    buffers: list[mx.array]
    numbers: Sequence[int]
    starts: Sequence[int]

    def task(self, weight: Prepared, first: int) -> Task:
        """Its first seven fields, if the unit's buffers are a launch's from the `first` on."""
        (one, at), (other, to), (_, numbers, starts) = weight.data, weight.scales, self
        data, scales = starts[one] + at, starts[other] + to
        own = weight.blocks
        if side := weight.side:  # In the same buffer, since a packed unit is one extent.
            own = starts[side[0]] + side[1] - scales, side[2]
        return first + numbers[one], data, first + numbers[other], scales, weight.rows, *own


class MlxProducts:
    def __init__(self, adopt: Adopt | None, own: GpuProduct | None) -> None:
        """`adopt` wraps a whole slot in place. Where it is or gives None, weights are copied."""
        self.temporaries = 0
        """Bytes of the copies and conversions in the graph that is being built."""
        self._adopt, self._own = adopt, own

    def growth(self, format: str) -> float:
        """The most `temporaries` that a product makes, for each byte of its unit."""
        steps = 2 if format in WIDENED and not self._own else 1
        return steps * GROWTH.get(format, 1) + (self._adopt is None)

    def table(self, pieces: list[Piece]) -> Table:
        is_in_place = all(self._wrapped(slot) is not None for _, _, slot, _ in pieces)
        return Table(sorted(pieces, key=itemgetter(1)), is_in_place)

    def steps(self, table: Table, rows: int) -> Iterable[tuple[int, Step]]:
        """Copies are made only as their steps are reached, and are not kept."""
        rows = min(rows, MOST_ROWS + 1)
        if not table.is_in_place:
            return self._steps(table.pieces, rows)
        if rows not in table.steps:
            table.steps[rows] = list(self._steps(table.pieces, rows))
        return table.steps[rows]

    def takes_expert(self, gate: Prepared, up: Prepared | None, down: Prepared) -> bool:
        """Whether `experts_at_once` does."""
        is_alike = up is None or (up.form.format == gate.form.format and up.is_plain)
        return is_alike and self._takes(gate, 1) and self._takes(down, 1)

    def experts_at_once(
        self, x: mx.array, works: list[ExpertWork], top_k: int, glu: Callable[..., mx.array]
    ) -> Iterator[tuple[list[int], mx.array]]:
        """Positions, and an output for each: a launch for all gates and ups, and one for downs."""
        assert self._own
        left = deque(works)
        while left:
            buffers, found = list[mx.array](), []
            while left and len(buffers) + _buffer_count(left[0][4]) <= BUFFERS:
                gate, up, down, positions, slot, starts = left.popleft()
                unit, first = self._located(slot, starts), len(buffers)
                tasks = unit.task(gate, first), up and unit.task(up, first), unit.task(down, first)
                found += [(position, *tasks) for position in positions]
                buffers += unit.buffers
                if slot.wrapped is None:
                    break  # It has been copied, and the memory plan has room for few copies.
            found.sort()
            inner, width, raising, lowering = down.columns, gate.columns, [], []
            for row, (position, gating, upping, downing) in enumerate(found):
                raising.append((*gating, position // top_k, 1, 2 * row * inner))
                if upping:
                    raising.append((*upping, position // top_k, 1, (2 * row + 1) * inner))
                lowering.append((*downing, row, 1, row * width))
            launch = self._own.launch(gate.form.format, width, 2 * inner, buffers, raising)
            both = launch(x, (len(found), 2 * inner))
            hidden = glu(*(mx.split(both, 2, -1) if up else (both[:, ::2], both[:, 1::2])))
            launch = self._own.launch(down.form.format, inner, width, buffers, lowering)
            yield [each[0] for each in found], launch(hidden, (len(found), width))

    def product(self, weight: Prepared, slot: MappedSlot, starts: list[int]) -> Step:
        """By MLX's own kernels, on views that the step keeps."""
        form, columns = weight.form, weight.columns
        if self._own and not is_mxfp8(form, columns) and self._own.widens(form.format, columns):
            return self._widened(weight, slot, starts)
        views = [
            None if like is None else self._view(weight, index, slot, starts)
            for index, like in enumerate(form[1:])
        ]
        odd = [self._starts_oddly(weight, index, slot, starts) for index in range(len(views))]
        times = PRODUCTS[form.format]

        def step(x: mx.array) -> mx.array:
            data, scales, offsets, bias = map(self._aligned, views, odd)
            y, size = times(x, form, data, scales, offsets)
            self.temporaries += size
            return y if bias is None else y + bias

        return step

    def resident(self, w: mx.array) -> Step:
        """[..., rows, in] times floats [..., out, in] that the client holds, paired by `...`."""
        format, (outs, columns) = _FLOAT_FORMATS[w.dtype], w.shape[-2:]
        launches: dict[int, Launch] = {}

        def step(x: mx.array) -> mx.array:
            rows = x.shape[-2]
            if not (self._own and self._own.takes(format, columns, rows)):
                y, size = times_floats(x, None, w)
                self.temporaries += size
                return y
            if rows not in launches:
                size, tasks = outs * columns * w.itemsize, []
                for n in range(w.nbytes // size):
                    matrix = 0, n * size, 0, 0, outs, 0, 0
                    tasks += tiles((*matrix, n * rows, rows, n * rows * outs), outs)
                data = w.reshape(-1).view(mx.uint8)
                launches[rows] = self._own.launch(format, columns, outs, [data], tasks)
            return launches[rows](x, (*x.shape[:-1], outs))

        return step

    def _widened(self, weight: Prepared, slot: MappedSlot, starts: list[int]) -> Step:
        """Our kernel makes the floats that MLX would make of the same matrix in BF16, or in FP8."""
        assert self._own
        unit, shape = self._located(slot, starts), (weight.rows, weight.columns)
        task = *unit.task(weight, 0), 0, 0, 0
        launch = self._own.launch(weight.form.format, weight.columns, 0, unit.buffers, [task])
        bias = None if weight.form.bias is None else self._view(weight, 3, slot, starts)
        is_odd = self._starts_oddly(weight, 3, slot, starts)

        def step(x: mx.array) -> mx.array:
            self.temporaries += 4 * weight.rows * weight.columns
            y, aligned = x @ launch(x, shape).T, self._aligned(bias, is_odd)
            return y if aligned is None else y + aligned

        return step

    def _takes(self, weight: Prepared, rows: int) -> bool:
        own = self._own
        return bool(own and weight.is_plain and own.takes(weight.form.format, weight.columns, rows))

    def _steps(self, pieces: list[Piece], rows: int) -> Iterator[tuple[int, Step]]:
        run: list[Piece] = []
        end = buffers = 0
        for piece in pieces:
            weight, first, slot, starts = piece
            is_taken, count = self._takes(weight, rows), _buffer_count(slot)
            goes_on = is_taken and first == end and slot.wrapped is not None
            if run and not (
                goes_on
                and weight.form.format == run[0][0].form.format
                and buffers + count <= BUFFERS
            ):
                yield run[0][1], self._launch(run, rows)
                run, buffers = [], 0
            if is_taken and count <= BUFFERS:
                run.append(piece)
                end, buffers = first + weight.rows, buffers + count
            else:
                yield first, self.product(weight, slot, starts)
        if run:
            yield run[0][1], self._launch(run, rows)

    def _launch(self, run: list[Piece], rows: int) -> Step:
        assert self._own
        (weight, start, _, _), buffers, tasks = run[0], list[mx.array](), list[Task]()
        width = sum(each.rows for each, _, _, _ in run)
        for each, first, slot, starts in run:
            unit = self._located(slot, starts)
            tasks += tiles((*unit.task(each, len(buffers)), 0, rows, first - start), width)
            buffers += unit.buffers
        launch = self._own.launch(weight.form.format, weight.columns, width, buffers, tasks)
        return lambda x: launch(x, (*x.shape[:-1], width))

    def _located(self, slot: MappedSlot, starts: list[int]) -> _Located:
        whole = self._wrapped(slot)
        if isinstance(whole, list):  # Copies of the unit's extents, on a device.
            return _Located(whole, range(len(whole)), [0] * len(whole))
        if whole is None:
            self.temporaries += len(slot.bytes)
            whole = mx.array(slot.bytes)
        return _Located([whole], [0] * len(starts), starts)

    def _wrapped(self, slot: MappedSlot) -> Any:
        if self._adopt and slot.wrapped is None:
            slot.wrapped = self._adopt(slot.bytes)
        return slot.wrapped

    def _view(self, weight: Prepared, index: int, slot: MappedSlot, starts: list[int]) -> mx.array:
        like: Any = weight.form[1 + index]
        whole, place = self._wrapped(slot), weight.places[index]
        assert place
        extent, start = place
        if isinstance(whole, list):
            whole = whole[extent]
        else:
            start += starts[extent]
        if whole is None:
            self.temporaries += like.nbytes
            inside = mx.array(slot.bytes[start : start + like.nbytes])
        else:
            inside = whole if whole.size == like.nbytes else whole[start : start + like.nbytes]
        if index == 0 and weight.form.format in _IN_WORDS:
            return inside.view(mx.uint32).reshape(len(like), -1)
        return inside.view(_DTYPES[like.dtype.name]).reshape(like.shape)

    @staticmethod
    def _starts_oddly(weight: Prepared, index: int, slot: MappedSlot, starts: list[int]) -> bool:
        if slot.wrapped is None or not (place := weight.places[index]):
            return False
        if isinstance(slot.wrapped, list):
            return bool(place[1] % DEVICE_ALIGNMENT)
        is_loaded_wide = index == 0 and weight.form.format in _READ_AS_STORED
        return is_loaded_wide and bool((starts[place[0]] + place[1]) % METAL_ALIGNMENT)

    def _aligned(self, view: mx.array | None, is_odd: bool) -> Any:
        """A copy of an array that starts oddly."""
        if view is None or not is_odd:
            return view
        self.temporaries += view.nbytes
        return (view.view(mx.uint8) ^ mx.array(0, mx.uint8)).view(view.dtype)


def _buffer_count(slot: MappedSlot) -> int:
    return len(slot.wrapped) if isinstance(slot.wrapped, list) else 1
