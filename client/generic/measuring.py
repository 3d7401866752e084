"""Measures a model's footprint, from the arrays that its layers would make."""

import math
from collections import Counter

import mlx.core as mx

from deltafin.client.footprint import ROUTE, Footprint
from deltafin.client.generic.caches import written
from deltafin.client.generic.frame import Frame, FrameLayer
from deltafin.client.generic.graphs import Graph, Value, blank, graph_of
from deltafin.client.generic.routing import stand_in
from deltafin.client.generic.runs import OWN, Call
from deltafin.client.kernels.backend import Backend

ROWS, POSITIONS = 24, 16_384
"""Beyond where sparse attention begins to choose. Twice each is measured too."""
SLACK = 3
"""A GPU frees an array some time after its last use."""
_VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"}
_VIEWS |= {"Transpose", "Unflatten", "Depends", "StopGradient", "SliceUpdate", "Full"}


def footprint(frame: Frame, backend: Backend) -> Footprint:
    counts = Counter(layer.signature for layer in frame.layers)
    kinds = {layer.signature: layer for layer in frame.layers}
    state = per_position = per_row = per_score = expanded = per_draft = 0
    for signature, layer in kinds.items():
        kept, products = _kept(frame, layer)
        if layer.cache.windows:
            per_position += counts[signature] * kept
        else:
            state += counts[signature] * kept
            per_draft += counts[signature] * products * bool(kept)
        least, longer, later, both = (
            _taken(_graph(frame, layer, rows, positions), backend.device == mx.gpu)
            for positions in (POSITIONS, 2 * POSITIONS)
            for rows in (ROWS, 2 * ROWS)
        )
        score = max(0, both - later - longer + least) / (ROWS * POSITIONS)
        row = max(0, (longer - least) / ROWS - score * POSITIONS) + 2 * products
        per_score, per_row = max(per_score, math.ceil(score)), max(per_row, math.ceil(row))
        expanded = max(expanded, math.ceil((later - least) / POSITIONS - score * ROWS))
    top_k = max(layer.top_k for layer in frame.layers)
    return Footprint(
        state=state,
        per_position=per_position + expanded,
        per_row=per_row,
        per_score=per_score,
        per_draft=per_draft + 8 * frame.vocabulary,
        residual=4 * frame.width,
        waiting=4 * (3 + top_k) * frame.width,
        routed=8 * frame.width + ROUTE * len(frame.layers) * top_k,
    )


def _kept(frame: Frame, layer: FrameLayer) -> tuple[int, int]:
    """For one row: the bytes of the layer's cache, and of its products with stored weights."""
    cache, sizes = layer.cache.opened(layer.cache.empty(), 0), [4 * frame.width]

    def answer(call: Call) -> object:
        if (y := stand_in(call)) is not OWN:
            sizes.append(y.nbytes)
        return y

    frame.start(layer, blank((1, 1, frame.width)), cache, 0).finish(answer)
    if layer.experts:
        sizes += [8 * layer.top_k * each.weight.shape[1] for _, each in layer.projections()]
    return sum(array.nbytes for array in written(cache)), sum(sizes)


def _graph(frame: Frame, layer: FrameLayer, rows: int, position: int) -> Graph:
    def run(x: mx.array) -> list[mx.array]:
        cache = layer.cache.opened(layer.cache.empty(), position)
        y = frame.start(layer, x, cache, position).finish(answer)
        return [y, *inputs, *written(cache)]

    def answer(call: Call) -> object:
        # No stand-in depends on its inputs, which would else be missing from the graph.
        inputs.extend(call.args)
        return stand_in(call)

    inputs: list[mx.array] = []
    return graph_of(run, [blank((1, rows, frame.width))])


def _taken(graph: Graph, is_on_gpu: bool) -> int:
    """The CPU may hold every array at once. A GPU runs a recurrence in one kernel, and does not."""
    last = {value[0]: n for n, each in enumerate(graph.operations) for value in each.inputs}
    alive: dict[str, int] = {}
    total = size = peak = 0
    for number, operation in enumerate(graph.operations):
        for value in operation.outputs if operation.name not in _VIEWS else ():
            alive[value[0]] = made = _size(value)
            total, size = total + made, size + made
        peak = max(peak, size)
        size -= sum(alive.pop(name, 0) for name, _, _ in operation.inputs if last[name] == number)
    return min(total, SLACK * peak) if is_on_gpu else total


def _size(value: Value) -> int:
    return math.prod(value[1]) * value[2].size
