"""Grouped-query attention with rotary positions, whole on the host: one MLX sync, not six."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.linear import StoredLinear
from deltafin.client.blocks.spans import Span, history_of
from deltafin.client.kernels.caches import History
from deltafin.client.kernels.native_backend import NativeBackend
from deltafin.client.kernels.native_cores import attend, on_host
from deltafin.client.leases import Array


class RotaryAttention:
    def __init__(self, stock: Any, backend: NativeBackend) -> None:
        self._backend = backend
        self._projections: list[StoredLinear] = [getattr(stock, f"{name}_proj") for name in "qkvo"]
        self._biases = [None if p.bias is None else on_host(p.bias) for p in self._projections]
        self._width, self._base, self._scale = stock.head_dim, stock.rope.base, stock.scale

    @staticmethod
    def can_replace(stock: Any) -> bool:
        rope = stock.rope
        return type(rope).__name__ == "RoPE" and rope.scale == 1 and not rope.traditional

    def make_cache(self) -> History:
        return History()

    def __call__(self, x: mx.array, mask: None, spans: list[Span]) -> mx.array:
        hidden = on_host(x)[0]
        rows, width = len(hidden), self._width
        q, k, v = (self._project(index, hidden).reshape(rows, -1, width) for index in range(3))
        runs = tuple((span.before.offset, span.rows.stop - span.rows.start) for span in spans)
        turns = _turns(runs, width, self._base)
        q, k = _rotate(q, *turns), _rotate(k, *turns)
        mixed = [
            attend(q[span.rows], keys, values, self._scale)
            for span in spans
            for keys, values in [history_of(span).extend(k[span.rows], v[span.rows])]
        ]
        return mx.array(self._project(3, np.concatenate(mixed).reshape(rows, -1))[None])

    def _project(self, index: int, x: Array) -> Array:
        projection, bias = self._projections[index], self._biases[index]
        y = self._backend.project(x, projection.rows(), projection.width)
        return y if bias is None else y + bias


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same.
def _turns(runs: tuple[tuple[int, int], ...], width: int, base: float) -> tuple[Array, Array]:
    """The cosines, and the signed sines, as [rows, 1, 2, width / 2]. Float32, as in training.

    `runs` has each sequence's first position and its count of rows.
    """
    frequencies = (base ** -(np.arange(0, width, 2) / width)).astype(np.float32)
    positions = [np.arange(first, first + rows, dtype=np.float32) for first, rows in runs]
    angles = np.concatenate(positions)[:, None] * frequencies
    cos, sin = (turn(angles.astype(np.float64)).astype(np.float32) for turn in (np.cos, np.sin))
    return np.stack([cos, cos], axis=1)[:, None], np.stack([-sin, sin], axis=1)[:, None]


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    halves = x.reshape(*x.shape[:2], 2, -1)
    turned: Array = halves * cos + halves[:, :, ::-1] * sin
    return turned.reshape(x.shape)
