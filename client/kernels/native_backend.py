"""The native back end: threaded SIMD on the CPU, which reads slots where they lie."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels import _native, backend
from deltafin.client.kernels.backend import Activation, ExpertWork, HostKernels, Piece, PlacedWeight
from deltafin.client.kernels.conversions import Values, as_rows, like, on_host
from deltafin.client.kernels.formats import float_weight
from deltafin.client.kernels.kv_cache import PLAIN, KVCache
from deltafin.client.kernels.native_cores import NativeAttention, NativeRecurrence, attend


class NativeBackend:
    name = "native"
    kv_steps = PLAIN
    device = mx.Device(mx.cpu)
    most_rows = 4096

    def __init__(self, threads: int) -> None:
        _native.set_threads(threads)
        plural = "s" * (threads > 1)
        self.description = f"{_native.selected()} on {threads} thread{plural}"
        self.host: HostKernels | None = HostKernels(_native.normalize, _native.rotate, attend)

    def busy_s(self) -> float:
        return _native.busy_s()

    def temporaries(self, formats: Collection[str], unit_size: int) -> int:
        return 0

    def prepare(self, weight: PlacedWeight) -> _native.Stored:
        return _native.Stored(*weight)

    def table(self, pieces: list[Piece]) -> _native.Table:
        return _native.Table(pieces)

    def may_bind(self, table: _native.Table) -> bool:
        return True

    def copy_of(self, slot: MappedSlot) -> MappedSlot:
        return MappedSlot(slot.bytes.copy())

    def linear(self, x: Values, tables: Iterable[_native.Table], width: int) -> Values:
        rows = as_rows(x)
        out = np.empty((len(rows), width), np.float32)
        for table in tables:
            _native.matmul(rows, table, out)
        return like(x, out)

    def experts(
        self, x: Values, batches: Iterable[list[ExpertWork]], weights: Array, activation: Activation
    ) -> Values:
        rows = as_rows(x)
        outputs = np.empty((*weights.shape, rows.shape[1]), np.float32)
        for works in batches:
            _native.experts(rows, works, outputs, *activation)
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

    def choose(
        self, logits: Array, bias: Array | None, top_k: int, renormalizes: bool
    ) -> tuple[Array, Array]:
        shape = len(logits), top_k
        ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
        _native.choose(logits, bias, renormalizes, ids, weights)
        return ids, weights

    def residual_mix(self, scorer: mx.array, epsilon: float) -> backend.ResidualMix:
        weights = on_host(scorer)

        def mix(blocks: Values, x: Values) -> Values:
            rows = as_rows(x)
            out = np.empty(rows.shape, np.float32)
            _native.mix_residuals(on_host(blocks), rows, weights, epsilon, out)
            return like(x, out)

        return mix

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
