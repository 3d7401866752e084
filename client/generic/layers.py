"""Runs one of mlx-lm's layers for the rows of several sequences, on the store's weights."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.layer import RoutedRows, Stream
from deltafin.client.blocks.linear import side_by_side
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows, joined, own
from deltafin.client.generic.caches import closed, position_of, written
from deltafin.client.generic.frame import FEW_ROWS, Frame, FrameLayer
from deltafin.client.generic.routing import as_one, best_first, probe, stand_in
from deltafin.client.generic.runs import OWN, Call, Port, PortKind
from deltafin.client.kernels.conversions import concatenated, on_host
from deltafin.client.kernels.kv_cache import RecurrentState
from deltafin.client.profile import Phase


class _Part:
    """Some rows of one sequence, on their way through the layer."""

    def __init__(self, frame: Frame, layer: FrameLayer, x: mx.array, state: Any, at: int) -> None:
        self.cache = layer.cache.opened(state, at)
        self.block: Sequence[mx.array] = ()
        """What the experts' block was called with."""
        self.answers: list[Any] | None = None
        self.needed = 0
        """How many of the answers come before the last write to a recurrent state."""
        self.run = frame.start(layer, x, self.cache, at)

    def record(self) -> None:
        self.answers = []

    def answer(self, value: Any) -> None:
        if self.answers is None:
            self.run.answer(value)
            return
        self.answers.append(value)
        before = list(self.cache.cache)
        self.run.answer(value)
        if any(old is not new for old, new in zip(before, self.cache.cache, strict=True)):
            self.needed = len(self.answers)


class GenericLayer:
    def __init__(self, frame: Frame, layer: FrameLayer, runtime: Runtime) -> None:
        self._frame, self._layer, self._runtime = frame, layer, runtime
        self._switch = runtime.weights.meter.switch
        self._is_on_host = runtime.backend.host is not None
        # On the host the next layer would wait for it at once.
        self._evaluate: Any = mx.eval if self._is_on_host else mx.async_eval
        stacks: list[list[Port]] = []
        for port in layer.linears:
            if stacks and port.shares_input is stacks[-1][-1]:
                stacks[-1].append(port)
            else:
                stacks.append([port])
        self._stacks = {
            ports[0]: (ports, side_by_side(*(port.stored for port in ports))) for ports in stacks
        }
        self._choice: tuple[mx.array, mx.array] | None = None
        """While it is routing: the block's input, and what was chosen for it."""
        self.gain = 0.0
        """By which the experts' sum is added to the residual stream, if that is all it does."""
        if layer.experts:
            ones = mx.ones(frame.width)
            norm = ones if layer.norm is None else layer.norm(ones)
            self._route = runtime.routing.add(layer.number, self._choose, best_first, norm)

    def __call__(self, stream: Stream, spans: list[SequenceRows]) -> Stream:
        return self._run(stream, spans, None)

    def begin(self, stream: Stream, spans: list[SequenceRows]) -> tuple[Stream, RoutedRows | None]:
        """The whole layer, as if its experts gave zeros."""
        withheld: list[RoutedRows] = []
        return self._run(stream, spans, withheld), next(iter(withheld), None)

    def end(self, x: Any, y: Any, shared: None) -> Any:
        return x + y * self.gain

    def _run(
        self, stream: Stream, spans: list[SequenceRows], withheld: list[RoutedRows] | None
    ) -> Stream:
        self._switch(Phase.ATTENTION)
        by_span = [self._parts(own(stream[0], span), span) for span in spans]
        parts = [part for each in by_span for part in each]
        while waiting := [(part, part.run.call) for part in parts if part.run.call]:
            # Sequences of different lengths may call different modules.
            port = min((call.port for _, call in waiting), key=lambda port: port.rank)
            group = [(part, call) for part, call in waiting if call.port is port]
            if port.kind is PortKind.BLOCK:
                self._switch(Phase.EXPERTS)
                for part, call in group:
                    part.block = call.args
                answers: list[Any] = [OWN] * len(group)
            elif port.kind is PortKind.EXPERTS:
                answers = self._mix(group, stream, withheld)
            else:
                self._multiply(port, group)
                continue
            for (part, _), answer in zip(group, answers, strict=True):
                part.answer(answer)
        x = joined([part.run.result for part in parts])
        pairs = zip(spans, by_span, strict=True)
        kept = [array for span, each in pairs for array in self._close(stream[0], span, each[-1])]
        # Or a cache that nothing reads yet would keep the graph of every pass.
        self._evaluate(x, kept)
        return [x]

    def _multiply(self, first: Port, group: list[tuple[_Part, Call]]) -> None:
        """Also answers the calls that follow with the same input, from the one product."""
        ports, product = self._stacks.get(first) or ([first], lambda x: [first.stored(x)])
        inputs = [call.args[0] for _, call in group]
        x: Any = inputs[0] if len(inputs) == 1 else _rows(inputs)
        outputs = map(mx.array, product(on_host(x))) if self._is_on_host else product(x)
        for port, y in zip(ports, outputs, strict=True):
            answers = [y] if len(inputs) == 1 else _apart(y, [each.shape[:-1] for each in inputs])
            for (part, _), own_x, answer in zip(group, inputs, answers, strict=True):
                if (call := part.run.call) and call.port is port and call.args[0] is own_x:
                    part.answer(answer)

    def _parts(self, x: mx.array, span: SequenceRows) -> list[_Part]:
        frame, layer, rows, at = self._frame, self._layer, x.shape[1], position_of(span.before)
        if layer.expands_cache and layer.cache.windows and 1 < rows <= FEW_ROWS:
            # Row by row it attends to the compressed cache, and the products are shared anyway.
            return [_Part(frame, layer, x[:, n : n + 1], span.before, at + n) for n in range(rows)]
        part = _Part(frame, layer, x, span.before, at)
        if layer.cache.size and (span.is_tentative or span.marks):
            part.record()
        return [part]

    def _mix(
        self,
        group: list[tuple[_Part, Call]],
        stream: Stream,
        withheld: list[RoutedRows] | None,
    ) -> list[Any]:
        layer, calls = self._layer, [call for _, call in group]
        assert layer.block and layer.experts
        sums = layer.experts.sums
        choices = [
            as_one(call.args[1], call.args[2] if sums else probe(layer.block, part.block)[1])
            for part, call in group
        ]
        normed, choice = _rows([part.block[0] for part, _ in group]), concatenated(choices, 0)
        self._choice = normed, choice
        try:
            ids, weights = self._route(normed, stream)
        finally:
            self._choice = None
        x, experts = _rows([call.args[0] for call in calls]), self._runtime.products.experts
        if withheld is not None:
            withheld.append(RoutedRows(x, ids, weights))
            return list(map(stand_in, calls))
        if sums:
            y = experts(layer.number, x, ids, weights)
            return _apart(y, [call.args[0].shape[:-1] for call in calls])
        # Each expert's output by itself, in the router's order, for mlx-lm's code to sum.
        ids = np.asarray(choice)[:, : layer.top_k].astype(np.int64).reshape(-1, 1)
        y = experts(layer.number, mx.repeat(x, layer.top_k, 1), ids, np.ones(ids.shape, np.float32))
        return _apart(y, [call.args[1].shape for call in calls])

    def _choose(self, x: mx.array) -> mx.array:
        layer = self._layer
        if self._choice and x is self._choice[0]:
            return self._choice[1]
        assert layer.block
        if layer.router is None:
            return as_one(*probe(layer.block, [x]))
        scores = layer.router(x[0])
        ids = mx.argsort(-scores, axis=-1)[:, : layer.top_k]
        return as_one(ids, mx.take_along_axis(scores, ids, axis=-1))

    def _close(self, stream: mx.array, span: SequenceRows, part: _Part) -> list[Any]:
        """Tells the span its caches, and gives the arrays that they wait for."""
        before, rows, at = span.before, span.rows.stop - span.rows.start, position_of(span.before)
        frame, layer = self._frame, self._layer
        if layer.cache.windows:
            span.after = lambda count: before.cut(at + count)
            return written(part.cache)
        if not layer.cache.size:
            span.after = lambda count: closed(None, at + count)
            return []
        known = {0: before, rows: closed(part.cache, at + rows)}
        x, answers = own(stream, span), (part.answers or [])[: part.needed]

        def replayed(count: int) -> RecurrentState:
            """The first rows go through the layer again, with the products that they had."""
            cache = layer.cache.opened(before, at)
            run = frame.start(layer, x[:, :count], cache, at)
            for answer in answers:
                run.answer(answer if answer is OWN else _first_rows(answer, rows, count))
            state = closed(cache, at + count)
            mx.async_eval(state.arrays[1:])  # type: ignore[no-untyped-call]
            return state

        known |= {mark: replayed(mark) for mark in span.marks if mark not in known}

        def after(count: int) -> RecurrentState:
            if count not in known:
                known.pop(rows, None)  # Or a rejection would hold three states.
            return known.get(count) or replayed(count)

        span.after = after if span.is_tentative else known.__getitem__
        return list(known[rows].arrays[1:])


def _rows(arrays: list[mx.array]) -> mx.array:
    """As one [1, rows, width]."""
    if len(arrays) == 1 and arrays[0].ndim == 3:
        return arrays[0]
    return concatenated([each.reshape(1, -1, each.shape[-1]) for each in arrays], 1)


def _apart(y: mx.array, shapes: list[tuple[int, ...]]) -> list[mx.array]:
    """Each shape lacks the last axis."""
    ends = list(accumulate(math.prod(shape) for shape in shapes[:-1]))
    parts = mx.split(y, ends, axis=-2) if ends else [y]
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _first_rows(y: mx.array, rows: int, count: int) -> mx.array:
    return y[:, :count] if y.shape[:2] == (1, rows) else y[: len(y) * count // rows]
