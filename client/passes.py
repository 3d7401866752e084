"""A pass: one sweep through the layers, which the rows of several sequences share.

Rows may leave between any two layers, and rejoin a later pass where they left.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.parts import Parts
from deltafin.client.blocks.spans import Span
from deltafin.client.diagnostics.profile import Phase
from deltafin.client.families.family import Network, Stream
from deltafin.client.kernels.caches import Cache
from deltafin.client.leases import Array
from deltafin.client.routes import Routes
from deltafin.daemon.protocol.routes import ID, WEIGHT


class _Place(NamedTuple):
    layer: int
    """The next to be computed."""
    stream: Stream
    rows: slice


@dataclass(eq=False)
class Step:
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
    logits: Array | None = None
    """[scored, vocabulary], once the step is through."""
    residuals: dict[int, mx.array] = field(default_factory=dict)
    """By tapped layer, [rows, hidden]."""
    _chosen: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    _after: dict[int, Callable[[int], Cache]] = field(default_factory=dict)
    _place: _Place | None = None

    @property
    def layer(self) -> int:
        """How many layers it has been through."""
        return self._place.layer if self._place else 0

    def routes(self) -> Routes:
        ids, weights = zip(*self._chosen.values(), strict=True)
        return Routes(list(self._chosen), np.stack(ids, axis=1), np.stack(weights, axis=1))

    def state_after(self, rows: int) -> list[Cache]:
        """As a pass over only the first rows would have left it. This reads no weights."""
        return [self._after[layer](rows) for layer in range(len(self.state))]


Stays = Callable[[Step], bool]
"""Asked before each layer whether a step goes on."""


def sweep(network: Network, parts: Parts, steps: Sequence[Step], stays: Stays) -> None:
    if fresh := [step for step in steps if step._place is None and stays(step)]:
        ids = mx.array([[token for step in fresh for token in step.ids]])
        _move(fresh, 0, network.enter(ids))
    for layer in range(network.layers + 1):
        here = [step for step in steps if step._place and step.layer == layer and stays(step)]
        if here and layer < network.layers:
            _compute(network, parts, layer, here)
        elif here:
            parts.weights.meter.switch(Phase.HEAD)
            _score(network, here)


def _compute(network: Network, parts: Parts, layer: int, steps: list[Step]) -> None:
    spans = [
        Span(rows, step.state[layer], step.marks, step.scored > 1)
        for step, rows in zip(steps, _slices(len(step.ids) for step in steps), strict=True)
    ]
    stream = network.layer(layer, _gather([step._place for step in steps]), spans)
    chosen = parts.routing.chosen(layer)
    for step, span in zip(steps, spans, strict=True):
        step._after[layer] = span.after
        if chosen:
            step._chosen[layer] = (
                chosen[0][span.rows].astype(ID),
                chosen[1][span.rows].astype(WEIGHT),
            )
        if layer in step.taps:
            step.residuals[layer] = mx.array(stream[0][0, span.rows])
    _move(steps, layer + 1, stream)


def _score(network: Network, steps: list[Step]) -> None:
    places = [
        place._replace(rows=slice(place.rows.stop - step.scored, place.rows.stop))
        for step in steps
        if step.scored and (place := step._place)
    ]
    logits = np.empty((0, network.vocabulary), np.float32)
    if places:
        logits = np.array(network.head(network.leave(_gather(places))))[0]
    for step, rows in zip(steps, _slices(step.scored for step in steps), strict=True):
        step.logits, step._place = logits[rows], _Place(network.layers + 1, [], rows)


def _move(steps: list[Step], layer: int, stream: Stream) -> None:
    for step, rows in zip(steps, _slices(len(step.ids) for step in steps), strict=True):
        step._place = _Place(layer, stream, rows)


def _gather(found: Sequence[_Place | None]) -> Stream:
    """The places' rows as one stream, which mostly they already are."""
    places = [place for place in found if place]
    first, ends = places[0].stream, [0, *(place.rows.stop for place in places)]
    in_order = [place.rows.start for place in places] == ends[:-1]
    if in_order and ends[-1] == first[0].shape[-2] and all(p.stream is first for p in places):
        return first
    join: Any = np.concatenate if isinstance(first[0], np.ndarray) else mx.concatenate
    return [
        join([place.stream[part][..., place.rows, :] for place in places], axis=-2)
        for part in range(len(first))
    ]


def _slices(counts: Iterable[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(accumulate(counts, initial=0))]
