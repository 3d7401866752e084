"""Grouped-query attention with rotary positions in MLX, from mlx-lm's own modules."""

from typing import Any

import mlx.core as mx

from deltafin.client.blocks.spans import Span, history_of, joined, own
from deltafin.client.kernels.caches import History


class GroupedAttention:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def make_cache(self) -> History:
        return History(mx.zeros)

    def __call__(self, x: mx.array, mask: None, spans: list[Span]) -> mx.array:
        stock = self._stock
        projected = stock.q_proj(x), stock.k_proj(x), stock.v_proj(x)
        mixed = [self._attend(span, *(own(each, span) for each in projected)) for span in spans]
        result: mx.array = stock.o_proj(joined(mixed))
        return result

    def _attend(self, span: Span, *projected: mx.array) -> mx.array:
        stock, history, rows = self._stock, history_of(span), projected[0].shape[1]
        q, k, v = (each.reshape(1, rows, -1, stock.head_dim).swapaxes(1, 2) for each in projected)
        q, k = (stock.rope(each, offset=history.offset) for each in (q, k))
        keys, values = history.extend(k[0].swapaxes(0, 1), v[0].swapaxes(0, 1))
        mixed = mx.fast.scaled_dot_product_attention(
            q, keys[None], values[None], scale=stock.scale, mask="causal" if rows > 1 else None
        )
        return mixed.swapaxes(1, 2).reshape(1, rows, -1)
