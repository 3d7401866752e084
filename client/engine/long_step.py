"""A prompt that goes whole through each layer before the next, so that each unit is read once."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.layer import Stream
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.engine.head import apply_head
from deltafin.client.engine.prompt_plan import PromptPlan
from deltafin.client.engine.rows import Allocate, NewFile, Rows, ScatteredRows, allocate
from deltafin.client.engine.sweep import Pace, SequenceStep, Waiting, lay_images
from deltafin.client.families.family import Network
from deltafin.client.kernels.backend import row_slices
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.profile import Phase
from deltafin.daemon.protocol.routes import ID, WEIGHT


class StepCancelled(Exception):
    """Within a layer, whose work is lost."""


@dataclass(eq=False, kw_only=True)
class LongStep(SequenceStep):
    """Too many rows to compute at once. They make a pass of their own."""

    plan: PromptPlan
    new_file: NewFile
    """For what lasts from layer to layer."""
    new_scratch: NewFile
    """For what a layer needs only until its end."""
    reached: Waiting = field(default_factory=lambda: Waiting(0, [], {}))

    @property
    def layer(self) -> int:
        return self.reached.layer + (self.logits is not None)

    @property
    def chunks(self) -> list[slice]:
        return list(row_slices(len(self.ids), self.plan.chunk))

    @property
    def in_memory(self) -> int:
        return min(len(self.ids), self.plan.in_memory)

    @property
    def size(self) -> int:
        """Of its rows in memory between layers."""
        _, stream, tapped = self.reached
        return sum(rows.size for rows in (*stream, *tapped.values()))

    def waiting(self, new_file: NewFile) -> Waiting:
        return self.reached

    def tapped(self, rows: int) -> Iterator[list[mx.array]]:
        for chunk in self.chunks:
            yield [mx.array(self.reached.tapped[layer][chunk]) for layer in self.taps]


def sweep_long(network: Network, runtime: Runtime, step: LongStep, pace: Pace) -> None:
    weights, holds = runtime.weights, step.plan.holds_spine
    # Each layer uses the same memory again, since new pages cost more than filling them.
    scratch: list[Allocate] = [functools.lru_cache(1)(allocate) for _ in range(3)]
    with runtime.routing.in_chunks():
        while step.logits is None and pace.stays(step):
            if not step.reached.stream:
                step.reached = Waiting(0, [_enter(network, step)], {})
            if step.layer == network.layers:
                weights.meter.switch(Phase.HEAD)
                step.logits = _score(network, step)
                return
            with weights.spine.holding() if holds else contextlib.nullcontext():
                _LayerPass(network, runtime, step, pace, scratch).run()
            pace.passed([step])


def _enter(network: Network, step: LongStep) -> Rows:
    """In the order of the ids, so that each unit of the embedding is read once."""
    ids, rows = np.array(step.ids), Rows(step.in_memory, step.new_file)
    found = ScatteredRows(step.plan.chunk, step.in_memory, step.new_scratch)
    order = np.argsort(ids, kind="stable")
    for chunk in step.chunks:
        (x,) = network.enter(mx.array(ids[None, order[chunk]]))
        found.put(order[chunk], np.asarray(x)[0])
    for chunk in step.chunks:
        taken = found.take(chunk)
        lay_images(step, taken, chunk.start)
        rows.append(taken)
    return rows


def _score(network: Network, step: LongStep) -> Array:
    stream = step.reached.stream
    return apply_head(
        network, [step.head_rows], lambda parts: _stream(network, stream, parts[0][1])
    )[0]


def _stream(network: Network, stream: list[Rows], chunk: slice) -> Stream:
    x, *earlier = (rows[chunk] for rows in stream)
    return [
        network.place(part) for part in ([x[None], np.stack(earlier)] if earlier else [x[None]])
    ]


class _LayerPass:
    """It changes the step only at its very end."""

    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        step: LongStep,
        pace: Pace,
        scratch: list[Allocate],
    ) -> None:
        self._network, self._runtime, self._step, self._pace = network, runtime, step, pace
        self._number, self._count = step.layer, len(step.ids)
        self._layer = network.halves[step.layer]
        self._caches: dict[int, Cache] = {0: step.state[step.layer]}
        self._result = Rows(step.in_memory, step.new_file)
        self._blocks: list[Rows] = []
        self._for_outputs, *others = scratch
        self._attended, self._shared = (Rows(step.in_memory, step.new_scratch, it) for it in others)
        self._has_shared = False
        self._routed: list[Array] = []
        """The experts' inputs, ids and weights."""

    def run(self) -> None:
        step, number = self._step, self._number
        for chunk in self._checking(step.chunks):
            self._begin(chunk)
        if self._routed:
            _, ids, weights = self._routed
            outputs, top_k = self._apply_experts(), ids.shape[1]
            for chunk in self._checking(step.chunks):
                own = outputs.take(slice(chunk.start * top_k, chunk.stop * top_k))
                self._end(chunk, own.reshape(-1, top_k, own.shape[1]), weights[chunk])
            step.chosen[number] = ids, weights
        _, (_, *earlier), tapped = step.reached
        step.after[number] = self._caches.__getitem__
        tapped = tapped | {number: self._result} if number in step.taps else tapped
        step.reached = Waiting(number + 1, [self._result, *earlier, *self._blocks], tapped)

    def _begin(self, chunk: slice) -> None:
        step, rows, caches = self._step, chunk.stop - chunk.start, self._caches
        marks = [mark - chunk.start for mark in step.marks if chunk.start < mark <= chunk.stop]
        span = SequenceRows(slice(0, rows), caches[chunk.start], marks)
        before = step.reached.stream
        (x, *earlier), routed = self._layer.begin(_stream(self._network, before, chunk), [span])
        if chunk.start not in step.marks:
            del caches[chunk.start]
        caches.update({chunk.start + count: span.after(count) for count in {*marks, rows}})
        for number, block in enumerate(earlier[0][len(before) - 1 :] if earlier else ()):
            if number == len(self._blocks):
                self._blocks.append(Rows(step.in_memory, step.new_file))
            self._blocks[number].append(self._on_host(block))
        (self._attended if routed else self._result).append(self._on_host(x))
        if not routed:
            return
        if routed.shared is not None:
            self._has_shared = True
            self._shared.append(self._on_host(routed.shared))
        parts = self._on_host(routed.x), routed.ids.astype(ID), routed.weights.astype(WEIGHT)
        self._routed = self._routed or [np.empty((self._count, a.shape[1]), a.dtype) for a in parts]
        for whole, part in zip(self._routed, parts, strict=True):
            whole[chunk] = part

    def _apply_experts(self) -> ScatteredRows:
        """Their outputs are kept apart, so that each row's can be summed in router order."""
        step, runtime, (x, ids, _) = self._step, self._runtime, self._routed
        runtime.routing.end_chunks(ids, self._pace.is_alone())
        chunk, in_memory = (count * ids.shape[1] for count in (step.plan.chunk, step.in_memory))
        outputs = ScatteredRows(chunk, in_memory, step.new_scratch, self._for_outputs)
        # Half as many as a chunk has, since they are copied on their way.
        arriving = runtime.products.expert_outputs(self._number, x, ids, max(1, chunk // 2))
        for places, values in self._checking(arriving):
            outputs.put(places, values)
        return outputs

    def _end(self, chunk: slice, outputs: Array, weights: Array) -> None:
        place: Callable[[Any], Any] = self._network.place
        y = place(self._runtime.backend.mix(outputs, weights).reshape(1, len(outputs), -1))
        shared = place(self._shared[chunk][None]) if self._has_shared else None
        x = self._layer.end(place(self._attended[chunk][None]), y, shared)
        self._result.append(self._on_host(x))

    def _on_host(self, x: Any) -> Array:
        self._runtime.weights.settle(x)
        return np.asarray(x).reshape(-1, x.shape[-1])

    def _checking(self, items: Any) -> Iterator[Any]:
        for item in items:
            if self._pace.is_cancelled(self._step):
                raise StepCancelled
            yield item
