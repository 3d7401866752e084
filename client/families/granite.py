"""Granite MoE: softmax over the chosen experts, and rotary grouped-query attention."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import granitemoe

from deltafin.client.blocks.experts import RoutedExperts, best
from deltafin.client.blocks.grouped_attention import GroupedAttention
from deltafin.client.blocks.host_layer import can_stay_on_host, move_to_host
from deltafin.client.blocks.metered import metered
from deltafin.client.blocks.parts import Parts
from deltafin.client.diagnostics.profile import Phase
from deltafin.client.families.assembly import assemble, check_top_k
from deltafin.client.families.family import Family, Network
from deltafin.client.kernels.backend import Activation, Expert, Weight
from deltafin.client.leases import Array
from deltafin.client.planning import Footprint
from deltafin.client.text.template_chat import TemplateChat
from deltafin.tiers.layouts.layout import count


class Mixture:
    def __init__(self, stock: Any, layer: int, parts: Parts, norm: mx.array) -> None:
        self._router = parts.backend.router(stock.router.layer.weight)
        self._top_k = stock.router.top_k
        self._experts = RoutedExperts(parts, layer, stock.switch_mlp, _split, Activation())
        self._route = parts.routing.add(layer, self.choose, norm)

    def __call__(self, x: mx.array) -> mx.array:
        return self._experts(x, *self._route(x))

    def choose(self, x: mx.array) -> tuple[Array, Array]:
        logits = self._router(x)
        ids = best(logits, self._top_k)
        chosen = logits[np.arange(len(ids))[:, None], ids]
        weights = np.exp(chosen - chosen[:, :1])
        return ids, weights / weights.sum(axis=-1, keepdims=True)


def _split(tensors: Mapping[str, Array]) -> Expert:
    if (both := tensors.get("input_linear.weight")) is not None:
        matrices = [both[: len(both) // 2], both[len(both) // 2 :], tensors["output_linear.weight"]]
    else:
        matrices = [tensors[f"switch_mlp.{name}_proj.weight"] for name in Expert._fields]
    return Expert(*(Weight(matrix, None) for matrix in matrices))


def _stock(config: dict[str, Any]) -> Any:
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"the activation {config['hidden_act']} is not supported")
    # Since version 5, transformers saves the rotary settings in one table.
    if rope := config.get("rope_parameters"):
        scaling = None if rope.get("rope_type", "default") == "default" else rope
        config = {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling} | config
    args = granitemoe.ModelArgs.from_dict(config)
    check_top_k(args.num_experts_per_tok, args.num_local_experts)
    if args.num_attention_heads % args.num_key_value_heads:
        raise ValueError("its heads do not divide into groups")
    return granitemoe.Model(args)


def _footprint(model: Any, backend: str) -> Footprint:
    args = model.args
    keys = args.num_key_value_heads * args.hidden_size // args.num_attention_heads
    experts = 3 * args.num_experts_per_tok * (args.hidden_size + args.intermediate_size)
    on_host = backend == "native" and not args.rope_scaling
    return Footprint(
        state=0,
        per_position=4 * args.num_hidden_layers * 2 * keys,
        per_row=4 * (16 * args.hidden_size + experts),
        per_draft=8 * args.vocab_size,
        per_score=0 if on_host else 4 * 2 * args.num_attention_heads,
    )


def _build(model: Any, resident: dict[str, mx.array], parts: Parts) -> Network:
    assemble(model, resident, parts, lambda path: [f"{path}.weight"])
    args, meter = model.args, parts.weights.meter
    caches = []
    on_host = can_stay_on_host(model.layers[0], parts)
    for number, layer in enumerate(model.layers):
        stock, norm = layer.self_attn, layer.post_attention_layernorm.weight
        if on_host:
            attention = move_to_host(layer, stock.head_dim, stock.scale)
        else:
            attention = GroupedAttention(stock)
        caches.append(attention.make_cache)
        layer.self_attn = metered(attention, meter, Phase.ATTENTION)
        mixture = Mixture(layer.block_sparse_moe, number, parts, norm)
        layer.block_sparse_moe = metered(mixture, meter, Phase.EXPERTS)
    body = model.model
    head = body.embed_tokens.as_linear if args.tie_word_embeddings else model.lm_head
    place: Any = np.array if on_host else mx.array
    return Network(
        stock=model,
        embed=body.embed_tokens,
        enter=lambda ids: [place(body.embed_tokens(ids)) * body.embedding_multiplier],
        layer=lambda number, stream, spans: [body.layers[number](stream[0], None, spans)],
        leave=lambda stream: body.norm(mx.array(stream[0])),
        head=lambda hidden: head(hidden) / args.logits_scaling,
        make_cache=lambda: [make() for make in caches],
        layers=args.num_hidden_layers,
        vocabulary=args.vocab_size,
        context=count(vars(args), "max_position_embeddings", most=1 << 31),
    )


FAMILY = Family(_stock, _footprint, _build, TemplateChat)
