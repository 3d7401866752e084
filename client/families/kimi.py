"""What Kimi Linear and K3 share: sigmoid routing with a bias, shared experts, KDA and MLA."""

import functools
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import kimi_k3

from deltafin.client.arrays import Array
from deltafin.client.blocks.dense import dense
from deltafin.client.blocks.experts import add_experts
from deltafin.client.blocks.kimi_attention import DeltaAttention, LatentAttention
from deltafin.client.blocks.metered import Block, metered
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.families.assembly import assemble, unpack
from deltafin.client.families.family import Network, Stream
from deltafin.client.families.splitting import named
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.backend import Activation, Backend, best
from deltafin.client.profile import Phase
from deltafin.tiers.catalog.layouts.layout import count


class SigmoidMixture:
    def __init__(
        self, stock: Any, layer: int, runtime: Runtime, activation: Activation, norm: mx.array
    ) -> None:
        self._args = stock.args
        self._router = runtime.backend.router(stock.gate.weight)
        self._bias = np.array(stock.e_score_correction_bias)
        self._runtime, self._layer = runtime, layer
        add_experts(runtime, layer, stock.switch_mlp, named, activation)
        self._down, self._norm, self._up = (
            getattr(stock, f"routed_expert_{name}", None)
            for name in ("down_proj", "norm", "up_proj")
        )
        shared = stock.shared_experts
        self._shared = dense(shared, runtime.backend, activation) if shared is not None else None
        self._route = runtime.routing.add(layer, self.choose, norm)

    def __call__(self, x: mx.array) -> mx.array:
        ids, weights = self._route(x)
        # The spine's part goes first, while the experts are being read.
        latent = x if self._down is None else self._down(x)
        shared = self._shared(x) if self._shared else None
        y: mx.array = self._runtime.products.experts(self._layer, latent, ids, weights)
        for step in (self._norm, self._up):
            y = y if step is None else step(y)
        return y if shared is None else y + shared

    def choose(self, x: mx.array) -> tuple[Array, Array]:
        args, logits = self._args, self._router(x)
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits))
        biased = scores + self._bias
        if args.num_expert_group > 1:
            groups = biased.reshape(len(biased), args.num_expert_group, -1)
            strength = np.sort(groups, axis=-1)[..., -2:].sum(axis=-1)
            weak = best(strength, args.num_expert_group)[:, args.topk_group :]
            np.put_along_axis(groups, weak[..., None], 0.0, axis=1)
        ids = best(biased, args.num_experts_per_token)
        weights = np.take_along_axis(scores, ids, axis=-1)
        if args.moe_renormalize and args.num_experts_per_token > 1:
            weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
        return ids, weights * args.routed_scaling_factor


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
    return Footprint(
        state=4 * recurrent * width * (kda["head_dim"] + 3 * kda["short_conv_kernel_size"]),
        per_position=4 * (args.num_hidden_layers - recurrent) * latent,
        per_row=4 * (3 * residuals * hidden + max(20 * width, 6 * args.intermediate_size, experts)),
        per_draft=4 * recurrent * (4 * width + kda["num_heads"]) + 8 * args.vocab_size,
    )


def build(
    model: Any, resident: dict[str, mx.array], runtime: Runtime, activation: Activation
) -> Network:
    text = _text(model)
    args, meter = text.args, runtime.weights.meter
    # mlx-lm would split it by head and quantize it anew, which changes the weights.
    for name in [name for name in resident if name.endswith("kv_b_proj.weight")]:
        unpack(resident, name, args.kv_lora_rank)
    assemble(model, resident, runtime, _sources)
    caches = []
    for number, layer in enumerate(model.layers):
        kind = DeltaAttention if layer.is_linear else LatentAttention
        attention = kind(layer.self_attn, runtime.backend)
        caches.append(attention.make_cache)
        layer.self_attn = metered(attention, meter, Phase.ATTENTION)
        mlp: Block
        if isinstance(layer.mlp, kimi_k3.KimiK3SparseMoE):
            norm = layer.post_attention_layernorm.weight
            mlp = SigmoidMixture(layer.mlp, number, runtime, activation, norm)
        else:
            mlp = dense(layer.mlp, runtime.backend, activation)
        layer.mlp = metered(mlp, meter, Phase.EXPERTS)
    return Network(
        stock=model,
        embed=text.model.embed_tokens,
        enter=lambda ids: [text.model.embed_tokens(ids)],
        layer=functools.partial(_layer, text.model),
        leave=functools.partial(_leave, text.model),
        head=text.model.embed_tokens.as_linear if text.lm_head is None else text.lm_head,
        make_cache=lambda: [make() for make in caches],
        layers=args.num_hidden_layers,
        vocabulary=args.vocab_size,
        context=count(vars(args), "max_position_embeddings", most=1 << 31),
    )


def _layer(body: Any, number: int, stream: Stream, spans: list[SequenceRows]) -> Stream:
    hidden, blocks = body.layers[number](stream[0], None, spans, _blocks(body, stream))
    return [hidden] if blocks is None else [hidden, blocks.raw, blocks.inv_rms[..., None]]


def _leave(body: Any, stream: Stream) -> mx.array:
    hidden = stream[0]
    if blocks := _blocks(body, stream):
        scorer = body.output_attn_res_norm.weight * body.output_attn_res_proj.weight.reshape(-1)
        hidden = kimi_k3._attn_res_mix(blocks, hidden, scorer, blocks.eps)
    result: mx.array = body.norm(hidden)
    return result


def _blocks(body: Any, stream: Stream) -> Any:
    """The earlier residuals that AttnRes mixes, as mlx-lm's layers take them."""
    if not body.use_attn_res:
        return None
    blocks = kimi_k3.ResidualBlocks(body.args.rms_norm_eps)
    if len(stream) > 1:
        blocks.raw, blocks.inv_rms = stream[1], stream[2][..., 0]
    return blocks
