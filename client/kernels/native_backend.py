"""The native back end: threaded SIMD on the CPU, which reads slots where they lie."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels import _native
from deltafin.client.kernels.activations import Values, as_rows, like
from deltafin.client.kernels.backend import (
    Activation,
    ExpertWork,
    KdaWeights,
    MlaWeights,
    Router,
    Rows,
)
from deltafin.client.kernels.native_cores import (
    WORK_PER_CALL,
    NativeAttention,
    NativeRecurrence,
    on_host,
)


class NativeBackend:
    """It takes activations in NumPy as well as in MLX, and answers in kind."""

    name = "native"
    device = mx.Device(mx.cpu)
    most_rows = 4096

    def __init__(self, threads: int) -> None:
        _native.set_threads(threads)
        plural = "s" * (threads > 1)
        self.description = f"{_native.selected()} on {threads} thread{plural}"

    def linear(self, x: Values, pieces: Iterable[Rows], width: int) -> Values:
        rows = as_rows(x)
        out = np.empty((len(rows), width), np.float32)
        for first, weight, _ in pieces:
            _native.matmul(rows, weight, out[:, first : first + len(weight.data)])
        return like(x, out)

    def experts(
        self, x: Values, batches: Iterable[list[ExpertWork]], weights: Array, activation: Activation
    ) -> Values:
        rows = as_rows(x)
        outputs = np.empty((*weights.shape, rows.shape[1]), np.float32)
        for works in batches:
            group: list[Any] = []
            work = 0
            for each in works:
                gate, up, down = each.expert
                group.append((gate, up, down, each.positions))
                work += 3 * len(each.positions) * len(gate.data) * rows.shape[1]
                if work > WORK_PER_CALL or each is works[-1]:
                    _native.experts(rows, group, outputs, *activation)
                    group, work = [], 0
        return like(x, self.mix(outputs, weights))

    def mix(self, outputs: Array, weights: Array) -> Array:
        """The sum that `experts` ends with, of outputs [rows, top_k, width]."""
        mixed = np.empty((len(outputs), outputs.shape[2]), np.float32)
        _native.mix(outputs, weights, mixed)
        return mixed

    def glu(self, gate: Values, up: Values, activation: Activation) -> Values:
        out = np.empty(gate.shape, np.float32)
        _native.glu(on_host(gate), on_host(up), out, *activation)
        return like(gate, out)

    def router(self, weight: mx.array) -> Router:
        data = on_host(weight)

        def logits(x: mx.array | Array) -> Array:
            rows = as_rows(x)
            out = np.empty((len(rows), len(data)), np.float32)
            _native.matmul(rows, (data, None), out)
            return out

        return logits

    def recurrence(self, delta: KdaWeights) -> NativeRecurrence:
        return NativeRecurrence(delta)

    def latent_attention(self, latent: MlaWeights) -> NativeAttention:
        return NativeAttention(latent)
