"""Finds out whether a layer only adds its experts' sum, so that it can run in two halves."""

from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.generic.frame import Frame, FrameLayer
from deltafin.client.generic.graphs import blank
from deltafin.client.generic.routing import probe, stand_in
from deltafin.client.generic.runs import Call, PortKind


def gain_of(frame: Frame, layer: FrameLayer) -> float:
    """The factor by which the layer adds its experts' weighted sum to its result, or else 0."""
    random, seen = np.random.default_rng(0), list[Any]()
    x = mx.array(random.standard_normal((1, 2, frame.width), np.float32))

    def result(outputs: mx.array) -> Any:
        def answer(call: Call) -> Any:
            if call.port.kind is PortKind.BLOCK:
                seen[:] = probe(call.port, call.args)
            elif call.port.kind is PortKind.EXPERTS:
                apart = outputs.reshape(*call.args[1].shape, -1)
                return (apart * call.args[2]).sum(axis=-2) if call.port.sums else apart
            elif call.port.kind is PortKind.LINEAR:
                # Not zeros, or a stored layer that scales the sum would pass for a constant.
                noise = np.random.default_rng(call.port.rank).standard_normal(stand_in(call).shape)
                return mx.array(noise, mx.float32) + mx.tanh(call.args[0][..., :1])
            return stand_in(call)

        cache = layer.cache.opened(layer.cache.empty(), 0)
        return np.array(frame.start(layer, x, cache, 0).finish(answer), np.float64)[0]

    if layer.projections()[-1][1].weight.shape[1] != frame.width:
        return 0.0
    outputs = random.standard_normal((2, layer.top_k, frame.width), np.float32) * [[[64]], [[1024]]]
    change = result(mx.array(outputs, mx.float32)) - result(blank(outputs.shape))
    summed = (outputs * np.array(seen[1]).reshape(2, -1, 1)).sum(axis=1)
    if not (size := (summed * summed).sum()) > 0:
        return 0.0
    # A config's factor has few digits, and the measure's last ones are rounding.
    gain = float(f"{(change * summed).sum() / size:.6g}")
    errors = np.abs(change - gain * summed).max(axis=1) / np.abs(summed).max(axis=1)
    return gain if errors.max() < 1e-4 * abs(gain) else 0.0
