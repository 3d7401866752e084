"""The native back end: threaded SIMD on the CPU, which reads slots where they lie."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from deltafin.client.kernels import _native
from deltafin.client.kernels.backend import Activation, Delta, Job, Latent, Router, Rows
from deltafin.client.kernels.native_cores import (
    WORK_PER_CALL,
    NativeAttention,
    NativeRecurrence,
    on_host,
)
from deltafin.client.leases import Array


class NativeBackend:
    name = "native"
    device = mx.Device(mx.cpu)
    most_rows = 4096

    def __init__(self, threads: int) -> None:
        _native.set_threads(threads)
        plural = "s" * (threads > 1)
        self.description = f"{_native.selected()} on {threads} thread{plural}"

    def project(self, x: Array, pieces: Iterable[Rows], width: int) -> Array:
        """`linear` for blocks that stay on the host."""
        out = np.empty((len(x), width), np.float32)
        for first, weight, _ in pieces:
            _native.matmul(x, weight, out[:, first : first + len(weight.data)])
        return out

    def linear(self, x: mx.array, pieces: Iterable[Rows], width: int) -> mx.array:
        out = self.project(_as_rows(x), pieces, width)
        return mx.array(out.reshape(*x.shape[:-1], width))

    def experts(
        self, x: mx.array, batches: Iterable[list[Job]], weights: Array, activation: Activation
    ) -> mx.array:
        rows = _as_rows(x)
        outputs = np.empty((*weights.shape, rows.shape[1]), np.float32)
        for jobs in batches:
            group, work = [], 0
            for job in jobs:
                group.append((*job.expert, job.positions))
                work += 3 * len(job.positions) * len(job.expert.gate.data) * rows.shape[1]
                if work > WORK_PER_CALL or job is jobs[-1]:
                    _native.experts(rows, group, outputs, activation.beta, activation.linear_beta)
                    group, work = [], 0
        mixed = np.empty_like(rows)
        _native.mix(outputs, weights, mixed)
        return mx.array(mixed.reshape(x.shape))

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        out = np.empty(gate.shape, np.float32)
        _native.glu(on_host(gate), on_host(up), out, activation.beta, activation.linear_beta)
        return mx.array(out)

    def router(self, weight: mx.array) -> Router:
        data = on_host(weight)

        def logits(x: mx.array) -> Array:
            rows = _as_rows(x)
            out = np.empty((len(rows), len(data)), np.float32)
            _native.matmul(rows, (data, None), out)
            return out

        return logits

    def recurrence(self, delta: Delta) -> NativeRecurrence:
        return NativeRecurrence(delta)

    def latent_attention(self, latent: Latent) -> NativeAttention:
        return NativeAttention(latent)


def _as_rows(x: mx.array) -> Array:
    return on_host(x).reshape(-1, x.shape[-1])
