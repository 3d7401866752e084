"""Kimi's two kinds of attention, with mlx-lm's modules around the back end's cores.

mlx-lm's own calls will not do. On Metal its KDA compiles a step that captures the weights,
and with more than one row its MLA expands the whole cache.
"""

from typing import Any

import mlx.core as mx

from deltafin.client.blocks.sequence_rows import SequenceRows, history_of, joined, own, recur
from deltafin.client.kernels.backend import Backend, KdaWeights, MlaWeights
from deltafin.client.kernels.kv_cache import RecurrentState


class DeltaAttention:
    def __init__(self, stock: Any, backend: Backend) -> None:
        self._stock = stock
        self._core = backend.recurrence(
            KdaWeights(stock.qkv_conv, stock.A_log, stock.dt_bias, stock.lower_bound)
        )
        self.make_cache = RecurrentState

    def __call__(self, x: mx.array, mask: None, spans: list[SequenceRows]) -> mx.array:
        stock = self._stock
        projections = stock.qkv_proj(x), stock.f_b_proj(stock.f_a_proj(x)), stock.b_proj(x)
        out = joined([recur(self._core, span, *projections) for span in spans])
        gate = stock.g_proj(x) if stock.use_full_rank_gate else stock.g_b_proj(stock.g_a_proj(x))
        result: mx.array = stock.o_proj(stock.o_norm(out).reshape(gate.shape) * mx.sigmoid(gate))
        return result


class LatentAttention:
    def __init__(self, stock: Any, backend: Backend) -> None:
        self._stock = stock
        self._core = backend.latent_attention(
            MlaWeights(stock.embed_q.weight, stock.unembed_out.weight, stock.scale)
        )
        self.make_cache = backend.make_history

    def __call__(self, x: mx.array, mask: None, spans: list[SequenceRows]) -> mx.array:
        stock = self._stock
        if stock.q_lora_rank is None:
            queries = stock.q_proj(x)
        else:
            queries = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(x)))
        latent, shared = mx.split(stock.kv_a_proj_with_mqa(x), [stock.kv_lora_rank], axis=-1)
        latent = mx.concatenate([stock.kv_a_layernorm(latent), shared], -1)
        out = joined([self._core(own(queries, s), own(latent, s), history_of(s)) for s in spans])
        if stock.use_gate:
            out = out * mx.sigmoid(stock.g_proj(x))
        result: mx.array = stock.o_proj(out)
        return result
