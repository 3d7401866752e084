"""Attention and KDA's recurrence on the native kernels, with their state in NumPy arrays."""

from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels import _native
from deltafin.client.kernels.backend import Index, KdaWeights, MlaWeights, latent_blocks, row_slices
from deltafin.client.kernels.conversions import like, on_host
from deltafin.client.kernels.formats import float_weight
from deltafin.client.kernels.kv_cache import KVCache, RecurrentState

WORK_PER_CALL = 4_000_000_000
"""Multiplications. Ctrl-C is heard only between calls."""
LATENT_ROWS = 64  # An absorbed row is 0.4 MB at K3's width.


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    scale: float,
    out: Array | None = None,
    sinks: Array | None = None,
    window: int = 0,
) -> Array:
    """Causal attention of queries [rows, heads, width], which are the last positions."""
    rows, heads, width = queries.shape
    positions = keys.shape[1]
    out = np.empty((rows, heads, values.shape[2]), np.float32) if out is None else out
    step = max(1, WORK_PER_CALL // (2 * heads * width * positions))
    if rows <= step:
        _native.attend(queries, keys, values, scale, out, sinks, window)
        return out
    for part in row_slices(rows, step):
        seen = slice(positions - rows + part.stop)
        _native.attend(
            queries[part], keys[:, seen], values[:, seen], scale, out[part], sinks, window
        )
    return out


def pick_positions(index: Index, part: slice, keys: Array, past: int) -> Array:
    """[rows, top_k], for that part of the rows that follow `past` positions."""
    weights, keys = on_host(index.weights[0, part]), keys[: past + part.stop]
    queries = on_host(index.queries[0, part]).reshape(*weights.shape, -1)
    scores = np.empty((len(weights), len(keys)), np.float32)
    chosen = np.empty((len(weights), index.top_k), np.int64)
    _native.pick_positions(queries, weights, keys, scores, chosen)
    return chosen


class NativeAttention:
    def __init__(self, latent: MlaWeights) -> None:
        self._embed = float_weight(on_host(latent.embed))
        self._unembed = float_weight(on_host(latent.unembed))
        self._scale = latent.scale

    def __call__(
        self, queries: Any, latent: Any, cache: KVCache, index: Index | None = None
    ) -> Any:
        heads, width, key_width = self._embed.data.shape
        rows = queries.shape[1]
        by_head = on_host(queries).reshape(rows, heads, -1)
        past = cache.offset
        new = [latent, index.keys] if index else [latent]
        keys, *index_keys = cache.extend(*(on_host(each).reshape(rows, 1, -1) for each in new))
        out = np.empty((rows, heads, self._unembed.data.shape[1]), np.float32)
        for part, sparse in latent_blocks(past, rows, LATENT_ROWS, index, heads, keys.shape[2]):
            own, seen = by_head[part], keys[:, : past + part.stop]
            absorbed = np.empty((len(own), heads, keys.shape[2]), np.float32)
            _native.matmul_heads(own[..., :key_width], self._embed, absorbed[..., :width])
            absorbed[..., width:] = own[..., key_width:]
            if sparse:
                chosen = pick_positions(sparse, part, index_keys[0][0], past)
                mixed = np.empty((len(own), heads, width), np.float32)
                _native.attend_chosen(absorbed, seen, seen[..., :width], chosen, self._scale, mixed)
            else:
                mixed = attend(absorbed, seen, seen[..., :width], self._scale)
            _native.matmul_heads(mixed, self._unembed, out[part])
        return like(queries, out.reshape(rows, -1))


class NativeRecurrence:
    def __init__(self, delta: KdaWeights) -> None:
        self._taps = on_host(delta.convolution.conv.weight[..., 0].T.astype(mx.float32))
        self._a_log = on_host(delta.a_log.astype(mx.float32))
        self._dt_bias = on_host(delta.dt_bias.astype(mx.float32)).reshape(len(self._a_log), -1)
        self._lower_bound = delta.lower_bound

    def __call__(self, qkv: Any, a: Any, b: Any, cache: RecurrentState) -> Any:
        rows, (heads, width) = qkv.shape[1], self._dt_bias.shape
        inputs, before = cache.arrays or (
            np.zeros((len(self._taps) - 1, qkv.shape[2]), np.float32),
            np.zeros((heads, width, width), np.float32),
        )
        # Others may hold the old state, so it is never written.
        inputs, memory = inputs.copy(), np.empty(before.shape, np.float32)
        convolved = np.empty((rows, qkv.shape[2]), np.float32)
        _native.convolve(on_host(qkv)[0], self._taps, inputs, convolved)
        out = np.empty((1, rows, heads, width), np.float32)
        _native.delta_rule(
            convolved.reshape(rows, 3, heads, width),
            on_host(a).reshape(rows, heads, width),
            on_host(b)[0],
            self._a_log,
            self._dt_bias,
            self._lower_bound,
            on_host(before),
            memory,
            out[0],
        )
        cache.arrays = inputs, memory
        return out if isinstance(qkv, np.ndarray) else mx.array(out)
