"""What Kimi Linear and K3 share: sigmoid routing with a bias, shared experts, KDA and MLA."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import kimi_k3

from deltafin.client.arrays import Array
from deltafin.client.blocks.dense import dense
from deltafin.client.blocks.experts import add_experts
from deltafin.client.blocks.kimi_attention import DeltaAttention, LatentAttention
from deltafin.client.blocks.layer import Dense, Layer, Mixture, RoutedRows, Stream
from deltafin.client.blocks.linear import side_by_side
from deltafin.client.blocks.lookahead import Preview
from deltafin.client.blocks.norms import norm_for
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.families.assembly import assemble, unpack
from deltafin.client.families.family import Network, RoutedLayer
from deltafin.client.families.splitting import named
from deltafin.client.footprint import ROUTE, Footprint, SparseRow
from deltafin.client.kernels.backend import Activation, Backend, ResidualMix, best, logistic
from deltafin.client.kernels.conversions import concatenated
from deltafin.tiers.catalog.layouts.layout import count


class SigmoidMixture:
    def __init__(
        self,
        stock: Any,
        layer: int,
        runtime: Runtime,
        activation: Activation,
        norm: mx.array,
        preview: Preview | None,
    ) -> None:
        backend, shared = runtime.backend, stock.shared_experts
        self._args, self._activation = stock.args, activation
        self._bias = np.array(stock.e_score_correction_bias)
        self._runtime = runtime
        add_experts(runtime, layer, stock.switch_mlp, named, activation)
        down, latent_norm, self._up = (
            getattr(stock, f"routed_expert_{name}", None)
            for name in ("down_proj", "norm", "up_proj")
        )
        self._norm = None if latent_norm is None else norm_for(latent_norm, backend)
        self._shared_down = None if shared is None else shared.down_proj
        first = [] if down is None else [down]
        first += [] if shared is None else [shared.gate_proj, shared.up_proj]
        self._first = side_by_side(*first) if first else lambda x: []
        logits = backend.router(stock.gate.weight)
        self._route = runtime.routing.add(layer, logits, self.choose, norm, preview)

    def begin(self, x: Any, stream: Stream) -> RoutedRows:
        ids, weights = self._route(x, stream)
        # The spine's part goes first, while the experts are being read.
        parts, shared = self._first(x), None
        if self._shared_down:
            glu = self._runtime.backend.glu
            shared = self._shared_down(glu(parts[-2], parts[-1], self._activation))
        return RoutedRows(parts[0] if self._up else x, ids, weights, shared)

    def end(self, y: Any, shared: Any) -> Any:
        if self._norm is not None:
            y = self._norm(y)
        y = self._up(y) if self._up else y
        return y if shared is None else y + shared

    def choose(self, logits: Array) -> tuple[Array, Array]:
        args, top_k = self._args, self._args.num_experts_per_token
        renormalizes = args.moe_renormalize and top_k > 1
        if args.num_expert_group > 1:
            ids, weights = self._choose_in_groups(logistic(logits))
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20 if renormalizes else 1
        else:
            ids, weights = self._runtime.backend.choose(logits, self._bias, top_k, renormalizes)
        return ids, weights * args.routed_scaling_factor

    def _choose_in_groups(self, scores: Array) -> tuple[Array, Array]:
        args, biased = self._args, scores + self._bias
        groups = biased.reshape(len(biased), args.num_expert_group, -1)
        strength = np.sort(groups, axis=-1)[..., -2:].sum(axis=-1)
        weak = best(strength, args.num_expert_group)[:, args.topk_group :]
        np.put_along_axis(groups, weak[..., None], 0.0, axis=1)
        ids = best(biased, args.num_experts_per_token)
        return ids, np.take_along_axis(scores, ids, axis=-1)


class _KimiAttentionHalf:
    """As in mlx-lm's layer, whose AttnRes would take every activation through MLX."""

    def __init__(self, stock: Any, attention: Any, backend: Backend) -> None:
        self._attention = attention
        self._attention_norm = norm_for(stock.input_layernorm, backend)
        self._mlp_norm = norm_for(stock.post_attention_layernorm, backend)
        self._starts_block = stock.use_attn_res and stock.is_block_start
        if stock.use_attn_res:
            self._attention_mix = _residual_mix(stock, "self_attention_res", backend)
            self._mlp_mix = _residual_mix(stock, "mlp_res", backend)

    def __call__(self, stream: Stream, spans: list[SequenceRows]) -> tuple[Stream, Any]:
        x, *earlier = stream
        mixed = self._attention_mix(earlier[0], x) if earlier else x
        y = self._attention(self._attention_norm(mixed), spans)
        if self._starts_block:
            earlier, x = [concatenated([*earlier, x], 0)], y
        else:
            x = x + y
        mixed = self._mlp_mix(earlier[0], x) if earlier else x
        return [x, *earlier], self._mlp_norm(mixed)

    def preview(self, _: Any, stream: Stream) -> Any:
        """Its router's input, if the blocks between had added nothing to an earlier stream."""
        return self._mlp_norm(self._mlp_mix(stream[1], stream[0]))


def _residual_mix(stock: Any, name: str, backend: Backend) -> ResidualMix:
    norm = stock[f"{name}_norm"]
    scorer = norm.weight * stock[f"{name}_proj"].weight.reshape(-1)
    mx.eval(scorer)
    return backend.residual_mix(scorer, norm.eps)


def _sources(path: str) -> list[str]:
    if path.endswith(".qkv_proj"):
        return [path.replace("qkv_proj", f"{name}_proj.weight") for name in "qkv"]
    if "_expert" in path:
        path = path.replace(".mlp.", ".block_sparse_moe.")
    return [f"{path}.weight"]


def _text(model: Any) -> Any:
    return getattr(model, "language_model", model)


def footprint(model: Any, backend: Backend) -> Footprint:
    args = _text(model).args
    kda, hidden = args.linear_attn_config, args.hidden_size
    width = kda["num_heads"] * kda["head_dim"]
    recurrent = sum(layer.is_linear for layer in model.layers)
    latent = (args.kv_lora_rank or 0) + (args.qk_rope_head_dim or 0)
    residuals = args.num_hidden_layers // (args.attn_res_block_size or args.num_hidden_layers) + 3
    routed = args.routed_expert_hidden_size or hidden
    experts = 3 * args.num_experts_per_token * (routed + args.moe_intermediate_size)
    indexers = [layer.self_attn.indexer for layer in model.layers if "indexer" in layer.self_attn]
    keys, indexed, sparse = sum(each.width for each in indexers), 0, SparseRow()
    for each in indexers[:1]:
        indexed = 2 * (each.heads + 1) * (each.width + 1)
        sparse = SparseRow.of(each.heads, each.top_k, args.num_attention_heads, latent)
    widest = max(20 * width + indexed, 6 * args.intermediate_size, experts)
    return Footprint(
        state=4 * recurrent * width * (kda["head_dim"] + 3 * kda["short_conv_kernel_size"]),
        per_position=4 * ((args.num_hidden_layers - recurrent) * latent + keys),
        per_row=4 * (3 * residuals * hidden + widest),
        residual=4 * hidden,
        waiting=4 * ((residuals + 2) * hidden + args.num_experts_per_token * routed),
        routed=8 * routed + ROUTE * args.num_hidden_layers * args.num_experts_per_token,
        per_draft=4 * recurrent * (4 * width + kda["num_heads"]) + 8 * args.vocab_size,
        sparse=sparse,
    )


def fit(model: Any, resident: dict[str, mx.array], runtime: Runtime) -> list[RoutedLayer]:
    args = _text(model).args
    count(vars(args), "max_position_embeddings", most=1 << 31)
    # mlx-lm would split it by head and quantize it anew, which changes the weights.
    for name in [name for name in resident if name.endswith("kv_b_proj.weight")]:
        unpack(resident, name, args.kv_lora_rank)
    assemble(model, resident, runtime, _sources)
    blocks = enumerate(layer.mlp for layer in model.layers)
    return [(number, mlp.switch_mlp, named) for number, mlp in blocks if "switch_mlp" in mlp]


def build(
    model: Any, resident: dict[str, mx.array], runtime: Runtime, activation: Activation
) -> Network:
    fit(model, resident, runtime)
    text = _text(model)
    args = text.args
    body, backend, caches, layers = text.model, runtime.backend, [], []
    for number, layer in enumerate(model.layers):
        attention = (DeltaAttention if layer.is_linear else LatentAttention)(
            layer.self_attn, backend
        )
        caches.append(attention.make_cache)
        half = _KimiAttentionHalf(layer, attention, backend)
        mlp: Mixture | Dense
        if isinstance(layer.mlp, kimi_k3.KimiK3SparseMoE):
            norm = layer.post_attention_layernorm.weight
            # Where a block starts, the stream before it is not the one that the layer mixes.
            preview = half.preview if layer.use_attn_res and not layer.is_block_start else None
            mlp = SigmoidMixture(layer.mlp, number, runtime, activation, norm, preview)
        else:
            mlp = dense(layer.mlp, backend, activation)
        layers.append(Layer(number, runtime, half, mlp))
    mix = _residual_mix(body, "output_attn_res", backend) if body.use_attn_res else None
    place: Any = np.array if backend.host else mx.array
    return Network(
        embed=body.embed_tokens,
        enter=lambda ids: [place(body.embed_tokens(ids))],
        layer=lambda number, stream, spans: layers[number](stream, spans),
        halves=layers,
        place=place,
        leave=lambda stream: body.norm(mx.array(mix(stream[1], stream[0]) if mix else stream[0])),
        head=body.embed_tokens.as_linear if text.lm_head is None else text.lm_head,
        make_cache=lambda: [make() for make in caches],
        layers=args.num_hidden_layers,
        vocabulary=args.vocab_size,
        context=args.max_position_embeddings,
    )
