"""Grouped-query attention with rotary positions in MLX, from mlx-lm's own modules."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from deltafin.client.blocks.sequence_rows import SequenceRows, history_of, joined, own
from deltafin.client.kernels.kv_cache import KVCache, KVSteps


class GroupedAttention:
    """`stock` may have `q_norm` and `k_norm`, and `sinks`. A `window` of 0 sees all positions."""

    def __init__(self, stock: Any, width: int, scale: float, window: int, steps: KVSteps) -> None:
        self._stock, self._steps = stock, steps
        self._width, self._scale, self._window = width, scale, window

    def make_cache(self) -> KVCache:
        return KVCache(mx.zeros, self._steps)

    def __call__(self, x: mx.array, mask: None, spans: list[SequenceRows]) -> mx.array:
        stock = self._stock
        q, k, v = stock.q_proj(x), stock.k_proj(x), stock.v_proj(x)
        if "q_norm" in stock:
            q, k = _normed(q, stock.q_norm), _normed(k, stock.k_norm)
        mixed = [self._attend(span, *(own(each, span) for each in (q, k, v))) for span in spans]
        result: mx.array = stock.o_proj(joined(mixed))
        return result

    def _attend(self, span: SequenceRows, *projected: mx.array) -> mx.array:
        stock, history, rows = self._stock, history_of(span), projected[0].shape[1]
        q, k, v = (each.reshape(1, rows, -1, self._width).swapaxes(1, 2) for each in projected)
        q, k = (stock.rope(each, offset=history.offset) for each in (q, k))
        keys, values = history.extend(k[0].swapaxes(0, 1), v[0].swapaxes(0, 1))
        mask: str | mx.array | None = "causal" if rows > 1 else None
        if 0 < self._window < history.offset:
            seen = min(history.offset, rows + self._window - 1)
            keys, values = keys[:, -seen:], values[:, -seen:]
            mask = create_causal_mask(rows, seen - rows, self._window) if rows > 1 else None
        mixed = mx.fast.scaled_dot_product_attention(
            q, keys[None], values[None], scale=self._scale, mask=mask, sinks=stock.get("sinks")
        )
        return mixed.swapaxes(1, 2).reshape(1, rows, -1)


def _normed(x: mx.array, norm: Any) -> mx.array:
    """By head or over all heads, as wide as the norm is."""
    result: mx.array = norm(x.reshape(-1, norm.weight.size)).reshape(x.shape)
    return result
