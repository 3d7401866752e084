"""Keeps a pre-norm layer of rotary attention in NumPy where it can, which saves every MLX sync."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.grouped_attention import GroupedAttention
from deltafin.client.blocks.norms import HostNorm
from deltafin.client.blocks.sequence_rows import SequenceRows, history_of
from deltafin.client.kernels.backend import Backend, HostKernels
from deltafin.client.kernels.conversions import on_host
from deltafin.client.kernels.kv_cache import KVCache


def stays_on_host(layer: Any, backend: Backend) -> bool:
    return is_known_rope(layer.self_attn.rope) and backend.host is not None


def is_known_rope(rope: Any) -> bool:
    return type(rope).__name__ in ("RoPE", "Llama3RoPE", "YarnRoPE") and not rope.traditional


def rotation(rope: Any, kernels: HostKernels) -> Callable[[Array, int], None]:
    """Turns heads [rows, heads, width] in place, from a position on."""
    described = _describe(rope)
    return lambda x, first: kernels.rotate(x, *_turns(((first, len(x)),), described))


def attention_for(layer: Any, backend: Backend, width: int, window: int = 0) -> Any:
    """For heads of that `width`. A layer that stays on the host has its norms replaced too."""
    scale = getattr(layer.self_attn, "scale", width**-0.5)
    if backend.host is None or not stays_on_host(layer, backend):
        return GroupedAttention(layer.self_attn, width, scale, window, backend.kv_steps)
    layer.input_layernorm = HostNorm(layer.input_layernorm, backend.host)
    layer.post_attention_layernorm = HostNorm(layer.post_attention_layernorm, backend.host)
    return RotaryAttention(layer.self_attn, backend.host, width, scale, window)


class _Rope(NamedTuple):
    frequencies: bytes
    """Float32, one for each pair of channels."""
    stretch: float
    """Multiplies the positions."""
    gain: float


class RotaryAttention:
    """Takes and gives NumPy arrays. `stock` may have `q_norm` and `k_norm`, and `sinks`."""

    def __init__(
        self, stock: Any, kernels: HostKernels, width: int, scale: float, window: int
    ) -> None:
        self._rotate, self._attend = kernels.rotate, kernels.attend
        self._qkv = stock.q_proj.fused([stock.q_proj, stock.k_proj, stock.v_proj])
        self._out = stock.o_proj
        self._width, self._scale, self._window = width, scale, window
        self._heads = stock.q_proj.width // width
        self._turned = self._heads + stock.k_proj.width // width
        self._norms = [HostNorm(stock[n], kernels) for n in ("q_norm", "k_norm") if n in stock]
        self._sinks = on_host(stock.sinks.astype(mx.float32)) if "sinks" in stock else None
        self._rope = _describe(stock.rope)

    def make_cache(self) -> KVCache:
        return KVCache()

    def __call__(self, x: Array, mask: None, spans: list[SequenceRows]) -> Array:
        rows, heads, turned = x.shape[1], self._heads, self._turned
        qkv = self._qkv(x).reshape(rows, -1, self._width)
        q, k, v = qkv[:, :heads], qkv[:, heads:turned], qkv[:, turned:]
        for norm, part in zip(self._norms, (q, k), strict=False):
            norm.in_place(part)
        runs = tuple([(span.before.offset, span.rows.stop - span.rows.start) for span in spans])
        self._rotate(qkv[:, :turned], *_turns(runs, self._rope))
        mixed = np.empty(q.shape, np.float32)
        for span in spans:
            own = span.rows
            keys, values = history_of(span).extend(k[own], v[own])
            self._attend(q[own], keys, values, self._scale, mixed[own], self._sinks, self._window)
        return self._out(mixed.reshape(1, rows, -1))  # type: ignore[no-any-return]


def _describe(rope: Any) -> _Rope:
    if "_freqs" in rope:
        frequencies = 1 / np.array(rope._freqs, np.float64)
    else:
        frequencies = rope.base ** -(np.arange(0, rope.dims, 2) / rope.dims)
    stretch, gain = getattr(rope, "scale", 1.0), getattr(rope, "mscale", 1.0)
    return _Rope(frequencies.astype(np.float32).tobytes(), stretch, gain)


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same.
def _turns(runs: tuple[tuple[int, int], ...], rope: _Rope) -> tuple[Array, Array]:
    """The cosines and sines as [rows, pairs], of angles that are float32, as in training.

    `runs` has each sequence's first position and its count of rows.
    """
    positions = [np.arange(first, first + rows, dtype=np.float32) for first, rows in runs]
    stretched = np.concatenate(positions) * np.float32(rope.stretch)
    angles = (stretched[:, None] * np.frombuffer(rope.frequencies, np.float32)).astype(np.float64)
    cos, sin = ((rope.gain * turn(angles)).astype(np.float32) for turn in (np.cos, np.sin))
    return cos, sin
