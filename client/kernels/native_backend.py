"""The native back end: threaded SIMD on the CPU, which reads slots where they lie."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels import _native, backend, native_cores
from deltafin.client.kernels.backend import Activation, ExpertWork, HostKernels, Rows
from deltafin.client.kernels.conversions import Values, as_rows, like, on_host
from deltafin.client.kernels.formats import float_weight
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.client.kernels.native_cores import NativeAttention, NativeRecurrence, attend


class NativeBackend:
    name = "native"
    device = mx.Device(mx.cpu)
    most_rows = 4096

    def __init__(self, threads: int) -> None:
        _native.set_threads(threads)
        plural = "s" * (threads > 1)
        self.description = f"{_native.selected()} on {threads} thread{plural}"
        self.host: HostKernels | None = HostKernels(_native.normalize, _native.rotate, attend)

    def linear(self, x: Values, pieces: Iterable[Rows], width: int) -> Values:
        rows = as_rows(x)
        out = np.empty((len(rows), width), np.float32)
        end = 0
        for weight, _ in pieces:
            first, end = end, end + len(weight.data)
            _native.matmul(rows, weight, out[:, first:end])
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
                if work > native_cores.WORK_PER_CALL or each is works[-1]:
                    _native.experts(rows, group, outputs, *activation)
                    group, work = [], 0
        return like(x, self.mix(outputs, weights))

    def mix(self, outputs: Array, weights: Array) -> Array:
        mixed = np.empty((len(outputs), outputs.shape[2]), np.float32)
        _native.mix(outputs, weights, mixed)
        return mixed

    def glu(self, gate: Values, up: Values, activation: Activation) -> Values:
        out = np.empty(gate.shape, np.float32)
        _native.glu(on_host(gate), on_host(up), out, *activation)
        return like(gate, out)

    def router(self, weight: mx.array) -> backend.Router:
        matrix, width = float_weight(on_host(weight)), len(weight)

        def logits(x: mx.array | Array) -> Array:
            rows = as_rows(x)
            out = np.empty((len(rows), width), np.float32)
            _native.matmul(rows, matrix, out)
            return out

        return logits

    def softmax_top(self, logits: Array, top_k: int, renormalizes: bool) -> tuple[Array, Array]:
        shape = len(logits), top_k
        ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
        _native.softmax_top(logits, renormalizes, ids, weights)
        return ids, weights

    def resident(self, weight: mx.array) -> Callable[[Any], Any]:
        times: Any = self.router(weight)
        return lambda x: like(x, times(x))

    def make_history(self) -> KVCache:
        return KVCache()

    def attend_last(self, queries: mx.array, keys: Array, values: Array, scale: float) -> mx.array:
        return mx.array(attend(on_host(queries), keys, values, scale))

    def recurrence(self, delta: backend.KdaWeights) -> NativeRecurrence:
        return NativeRecurrence(delta)

    def latent_attention(self, latent: backend.MlaWeights) -> NativeAttention:
        return NativeAttention(latent)
