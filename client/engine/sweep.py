"""A pass: one sweep through the layers, which the rows of several sequences share.

Rows may leave between any two layers, and rejoin a later pass where they left.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.layer import Stream
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.engine.head import HeadRows, Parts, PromptReader, apply_head
from deltafin.client.engine.rows import NewFile, Rows
from deltafin.client.families.family import Network
from deltafin.client.kernels.conversions import concatenated
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.profile import Phase
from deltafin.client.store.routes import Routes
from deltafin.daemon.protocol.routes import ID, WEIGHT

UNENTERED = -1


@dataclass(eq=False)
class _Group:
    """Rows that go through the layers in one stream, for as long as none leaves or joins."""

    layer: int
    """The next to be computed."""
    stream: Stream
    rows: list[slice]
    """Each step's."""


class Waiting(NamedTuple):
    """A step's rows between two layers."""

    layer: int
    """The next to be computed."""
    stream: list[Rows]
    """The residual stream, and then each earlier one."""
    tapped: dict[int, Rows]


@dataclass(eq=False)
class SequenceStep:
    """One sequence's rows on their way through the model. No failure in a pass spoils it."""

    ids: Sequence[int]
    state: Sequence[Cache]
    """Each layer's cache before these rows, which stays as it is."""
    scored: int = 1
    """The last rows, whose logits are wanted. All but the first of them may be rejected."""
    marks: Sequence[int] = ()
    """Further counts of rows for which `state_after` will be called."""
    taps: Sequence[int] = ()
    """The layers after which the residual stream is kept."""
    reader: PromptReader | None = None
    images: Sequence[tuple[int, Array]] = ()
    """[rows, hidden] that replace the embeddings of its ids, each from that row on."""
    logits: Array | None = None
    """[scored, vocabulary], once the step is through."""
    residuals: dict[int, mx.array] = field(default_factory=dict)
    """By tapped layer, [rows, hidden]."""
    chosen: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """By layer, the experts and their weights."""
    after: dict[int, Callable[[int], Cache]] = field(default_factory=dict)
    """By layer, its cache after so many rows."""
    _group: _Group = field(default_factory=lambda: _Group(UNENTERED, [], []))
    _rows: slice = field(default_factory=lambda: slice(0))
    _faults: int = 0
    """The GPU's count when the step entered the model."""

    @property
    def layer(self) -> int:
        """How many layers it has been through."""
        return max(0, self._group.layer)

    @property
    def head_rows(self) -> HeadRows:
        return HeadRows(len(self.ids), self.scored, self.reader)

    def routes(self) -> Routes:
        ids, weights = zip(*self.chosen.values(), strict=True)
        by_layer = np.array(ids, ID), np.array(weights, WEIGHT)
        return Routes(list(self.chosen), *(each.swapaxes(0, 1) for each in by_layer))

    def state_after(self, rows: int) -> list[Cache]:
        """As a pass over only the first rows would have left it. This reads no weights."""
        return [self.after[layer](rows) for layer in range(len(self.state))]

    def tapped(self, rows: int) -> Iterator[list[mx.array]]:
        """The first rows after each of the `taps`, a chunk at a time."""
        yield [self.residuals[layer][:rows] for layer in self.taps]

    def waiting(self, new_file: NewFile) -> Waiting:
        parts = (np.asarray(part[:, self._rows]) for part in self._group.stream)
        stream = [Rows.of(rows, new_file) for part in parts for rows in part]
        tapped = {n: Rows.of(np.asarray(rows), new_file) for n, rows in self.residuals.items()}
        return Waiting(self.layer, stream, tapped)


class Pace:
    """How a caller steers a pass between its layers. By default all steps go to the end."""

    def stays(self, step: SequenceStep) -> bool:
        """Asked before each layer."""
        return True

    def passed(self, steps: Sequence[SequenceStep]) -> None:
        """They have been through a layer together."""

    def is_cancelled(self, step: SequenceStep) -> bool:
        """Asked of a long step between its chunks."""
        return False

    def is_alone(self) -> bool:
        """Whether no other pass is waiting, so that reading far ahead is not in vain."""
        return True


def sweep(network: Network, runtime: Runtime, steps: Sequence[SequenceStep], pace: Pace) -> None:
    stays = pace.stays
    for step in steps:
        if step._faults != runtime.weights.faults:
            step._group, step.logits = _Group(UNENTERED, [], []), None
            step._faults = runtime.weights.faults
    if fresh := [step for step in steps if step._group.layer == UNENTERED and stays(step)]:
        ids = mx.array([[token for step in fresh for token in step.ids]])
        _group(fresh, 0, _with_images(network, network.enter(ids), fresh))
    for layer in range(network.layers + 1):
        here = [step for step in steps if step._group.layer == layer and stays(step)]
        if here and layer < network.layers:
            _compute(network, runtime, layer, here)
            pace.passed(here)
        elif here:
            runtime.weights.meter.switch(Phase.HEAD)
            _score(network, here)


def lay_images(step: SequenceStep, x: Array, first: int = 0) -> None:
    """Writes the step's images into `x`, which has its embeddings from the row `first` on."""
    for at, rows in step.images:
        start, end = max(at, first), min(at + len(rows), first + len(x))
        if start < end:
            x[start - first : end - first] = rows[start - at : end - at]


def _with_images(network: Network, stream: Stream, steps: list[SequenceStep]) -> Stream:
    if not any(step.images for step in steps):
        return stream
    x = np.array(stream[0])
    for step, rows in zip(steps, _slices(len(step.ids) for step in steps), strict=True):
        lay_images(step, x[0, rows])
    return [network.place(x)]


def _compute(network: Network, runtime: Runtime, layer: int, steps: list[SequenceStep]) -> None:
    group = steps[0]._group
    if [step._group is group and step._rows for step in steps] != group.rows:
        group = _group(steps, layer, _gather([(step._group, step._rows) for step in steps]))
    spans = [
        SequenceRows(step._rows, step.state[layer], step.marks, step.scored > 1) for step in steps
    ]
    stream = network.layer(layer, group.stream, spans)
    runtime.weights.end_layer()
    chosen = runtime.routing.chosen(layer)
    for step, span in zip(steps, spans, strict=True):
        step.after[layer] = span.after
        if chosen:
            step.chosen[layer] = chosen[0][span.rows], chosen[1][span.rows]
        if layer in step.taps:
            step.residuals[layer] = mx.array(stream[0][0, span.rows])
    group.layer, group.stream = layer + 1, stream


def _score(network: Network, steps: list[SequenceStep]) -> None:
    def stream_of(parts: Parts) -> Stream:
        places = ((steps[place], steps[place]._rows.start, rows) for place, rows in parts)
        return _gather([(s._group, slice(at + r.start, at + r.stop)) for s, at, r in places])

    found = apply_head(network, [step.head_rows for step in steps], stream_of)
    for step, logits in zip(steps, found, strict=True):
        step.logits, step._group = logits, _Group(network.layers + 1, [], [])


def _group(steps: list[SequenceStep], layer: int, stream: Stream) -> _Group:
    group = _Group(layer, stream, _slices(len(step.ids) for step in steps))
    for step, rows in zip(steps, group.rows, strict=True):
        step._group, step._rows = group, rows
    return group


def _gather(places: Sequence[tuple[_Group, slice]]) -> Stream:
    return [
        concatenated([group.stream[part][..., rows, :] for group, rows in places], -2)
        for part in range(len(places[0][0].stream))
    ]


def _slices(counts: Iterable[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
