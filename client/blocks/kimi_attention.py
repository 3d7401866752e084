"""Kimi's two kinds of attention, with mlx-lm's modules around the back end's cores.

mlx-lm's own calls will not do. On Metal its KDA compiles a step that captures the weights,
and with more than one row its MLA expands the whole cache.
"""

from typing import Any

from deltafin.client.blocks.linear import side_by_side
from deltafin.client.blocks.norms import layer_norm_for, norm_for
from deltafin.client.blocks.sequence_rows import SequenceRows, history_of, joined, own, recur
from deltafin.client.kernels.backend import GATE, Backend, Index, KdaWeights, MlaWeights
from deltafin.client.kernels.conversions import concatenated
from deltafin.client.kernels.kv_cache import RecurrentState


class DeltaAttention:
    """Projections that take the same input and lie next to each other make one product."""

    def __init__(self, stock: Any, backend: Backend) -> None:
        is_full_rank = stock.use_full_rank_gate
        self._qkv_and_decay = side_by_side(stock.qkv_proj, stock.f_a_proj)
        self._raise_decay = stock.f_b_proj
        self._b_and_gate = side_by_side(
            stock.b_proj, stock.g_proj if is_full_rank else stock.g_a_proj
        )
        self._raise_gate = None if is_full_rank else stock.g_b_proj
        self._norm, self._out, self._glu = (
            norm_for(stock.o_norm, backend),
            stock.o_proj,
            backend.glu,
        )
        self._core = backend.recurrence(
            KdaWeights(stock.qkv_conv, stock.A_log, stock.dt_bias, stock.lower_bound)
        )
        self.make_cache = RecurrentState

    def __call__(self, x: Any, spans: list[SequenceRows]) -> Any:
        qkv, decay = self._qkv_and_decay(x)
        decay = self._raise_decay(decay)
        b, gate = self._b_and_gate(x)
        out = joined([recur(self._core, span, qkv, decay, b) for span in spans])
        if self._raise_gate:
            gate = self._raise_gate(gate)
        return self._out(self._glu(gate, self._norm(out).reshape(gate.shape), GATE))


class LatentAttention:
    """An indexer's projections join the products that take the same inputs."""

    def __init__(self, stock: Any, backend: Backend) -> None:
        indexer = stock.get("indexer")
        if stock.q_lora_rank is None:
            self._lower, self._queries = [], side_by_side(stock.q_proj)
        else:
            self._lower = [stock.q_a_proj, norm_for(stock.q_a_layernorm, backend)]
            self._queries = side_by_side(stock.q_b_proj, *([indexer.wq_b] if indexer else []))
        self._from_input = side_by_side(
            *([indexer.wk, indexer.weights_proj] if indexer else []),
            stock.kv_a_proj_with_mqa,
            *([stock.g_proj] if stock.use_gate else []),
        )
        self._top_k = indexer.top_k if indexer else 0
        if indexer:
            self._key_norm = layer_norm_for(indexer.k_norm, backend)
        self._norm, self._rank = norm_for(stock.kv_a_layernorm, backend), stock.kv_lora_rank
        self._out, self._glu = stock.o_proj, backend.glu
        self._core = backend.latent_attention(
            MlaWeights(stock.embed_q.weight, stock.unembed_out.weight, stock.scale)
        )
        self.make_cache = backend.make_history

    def __call__(self, x: Any, spans: list[SequenceRows]) -> Any:
        lowered, rank = x, self._rank
        for step in self._lower:
            lowered = step(lowered)
        queries, *indexed = self._queries(lowered)
        parts = self._from_input(x)
        if indexed:
            keys, weights, *parts = parts
            # The weights' factor, 1 / sqrt(heads * width), would not change which scores are best.
            indexed += [weights, self._key_norm(keys)]
        latent, *gates = parts
        latent = concatenated([self._norm(latent[..., :rank]), latent[..., rank:]], -1)
        out = joined([self._attend(span, queries, latent, *indexed) for span in spans])
        return self._out(self._glu(gates[0], out, GATE) if gates else out)

    def _attend(self, span: SequenceRows, *arrays: Any) -> Any:
        queries, latent, *indexed = [own(array, span) for array in arrays]
        index = Index._make([*indexed, self._top_k]) if indexed else None
        return self._core(queries, latent, history_of(span), index)
