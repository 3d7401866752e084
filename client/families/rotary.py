"""What most families share: pre-norm layers of rotary attention and softmax-routed experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.dense import dense
from deltafin.client.blocks.experts import add_experts
from deltafin.client.blocks.layer import Dense, Layer, Mixture, RoutedRows, Stream
from deltafin.client.blocks.rotary_attention import attention_for, stays_on_host
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.families.assembly import assemble
from deltafin.client.families.configs import (
    UNSTATED_CONTEXT,
    check_top_k,
    require,
    with_rotary_keys,
)
from deltafin.client.families.family import Network, RoutedLayer
from deltafin.client.families.rope_scaling import scaled_rope
from deltafin.client.families.splitting import named
from deltafin.client.footprint import ROUTE, Footprint
from deltafin.client.kernels.backend import Activation, Backend
from deltafin.client.weights.places import Split
from deltafin.tiers.catalog.layouts.layout import count


@dataclass(frozen=True)
class Traits:
    """What sets a family apart, beyond what mlx-lm's modules show."""

    block: str = "mlp"
    """mlx-lm's name for a layer's feed-forward block. The next two are paths within it."""
    router: str = "gate"
    experts: str = "switch_mlp"
    split: Split = named
    activation: Activation = field(default_factory=Activation)
    renormalizes: bool = True
    """Whether the softmax is over the chosen experts, and not over all."""
    windows: Sequence[int] = (0,)
    """The positions that each layer sees, in a pattern that repeats. 0 is all."""
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logit_divisor: float = 1.0


class SoftmaxMixture:
    def __init__(self, model: Any, layer: int, runtime: Runtime) -> None:
        traits, stock = model.traits, model.layers[layer]
        router, experts = attrgetter(traits.router, traits.experts)(stock[traits.block])
        self._bias = np.array(router.bias) if "bias" in router else None
        self._top_k, self._renormalizes = model.args.num_experts_per_tok, traits.renormalizes
        self._runtime = runtime
        add_experts(runtime, layer, experts, traits.split, traits.activation)
        logits, norm = runtime.backend.router(router.weight), stock.post_attention_layernorm.weight
        self._route = runtime.routing.add(layer, logits, self.choose, norm)

    def begin(self, x: Any, stream: Stream) -> RoutedRows:
        return RoutedRows(x, *self._route(x, stream))

    def end(self, y: Any, shared: None) -> Any:
        return y

    def choose(self, logits: Array) -> tuple[Array, Array]:
        logits = logits if self._bias is None else logits + self._bias
        return self._runtime.backend.choose(logits, None, self._top_k, self._renormalizes)


class _RotaryAttentionHalf:
    def __init__(self, stock: Any, attention: Any, gain: float) -> None:
        self._before, self._after = stock.input_layernorm, stock.post_attention_layernorm
        self._attention, self._gain = attention, gain

    def __call__(self, stream: Stream, spans: list[SequenceRows]) -> tuple[Stream, Any]:
        y = self._attention(self._before(stream[0]), None, spans)
        x = stream[0] + (y if self._gain == 1 else y * self._gain)
        return [x], self._after(x)


def frame(module: ModuleType, config: dict[str, Any], traits: Traits) -> Any:
    """The model of that module of mlx-lm, for `footprint` and `build`."""
    require(config, hidden_act="silu")
    config = with_rotary_keys(config)
    args = module.ModelArgs.from_dict(config)
    context = config.get("max_position_embeddings")
    args.max_position_embeddings = UNSTATED_CONTEXT if context is None else context
    check_top_k(args.num_experts_per_tok, config.get("num_experts") or args.num_local_experts)
    if args.num_attention_heads % args.num_key_value_heads:
        raise ValueError("its heads do not divide into groups")
    width = _head_width(args)
    if config.get("head_dim") not in (None, width):
        raise ValueError(f"head_dim {config['head_dim']} is not supported")
    model = module.Model(args)
    model.traits = traits
    if args.rope_scaling:
        rope, args.max_position_embeddings = scaled_rope(args, width)
        for layer in model.layers:
            layer.self_attn.rope = rope
    return model


def _head_width(args: Any) -> int:
    return int(getattr(args, "head_dim", None) or args.hidden_size // args.num_attention_heads)


def footprint(model: Any, backend: Backend) -> Footprint:
    args = model.args
    hidden, head = args.hidden_size, _head_width(args)
    inner = getattr(args, "moe_intermediate_size", args.intermediate_size)
    experts = 3 * max(args.num_experts_per_tok * (hidden + inner), args.intermediate_size)
    on_host = stays_on_host(model.layers[0], backend)
    return Footprint(
        state=0,
        per_position=4 * args.num_hidden_layers * 2 * args.num_key_value_heads * head,
        per_row=4 * (16 * max(hidden, args.num_attention_heads * head) + experts),
        per_draft=8 * args.vocab_size,
        residual=4 * hidden,
        waiting=4 * (3 + args.num_experts_per_tok) * hidden,
        routed=8 * hidden + ROUTE * args.num_hidden_layers * args.num_experts_per_tok,
        per_score=0 if on_host else 4 * 2 * args.num_attention_heads,
    )


def fit(model: Any, resident: dict[str, mx.array], runtime: Runtime) -> list[RoutedLayer]:
    count(vars(model.args), "max_position_embeddings", most=1 << 31)
    assemble(model, resident, runtime, lambda path: [f"{path}.weight"])
    traits = model.traits
    blocks = enumerate(layer[traits.block] for layer in model.layers)
    return [(n, each[traits.experts], traits.split) for n, each in blocks if traits.experts in each]


def build(model: Any, resident: dict[str, mx.array], runtime: Runtime) -> Network:
    fit(model, resident, runtime)
    args, traits = model.args, model.traits
    on_host, width = stays_on_host(model.layers[0], runtime.backend), _head_width(args)
    caches, layers, gain = [], [], traits.residual_gain
    for number, layer in enumerate(model.layers):
        block: Mixture | Dense
        if traits.experts in layer[traits.block]:
            block = SoftmaxMixture(model, number, runtime)
        else:
            block = dense(layer[traits.block], runtime.backend, traits.activation)
        window = traits.windows[number % len(traits.windows)]
        attention = attention_for(layer, runtime.backend, width, window)
        caches.append(attention.make_cache)
        layers.append(
            Layer(number, runtime, _RotaryAttentionHalf(layer, attention, gain), block, gain)
        )
    body = model.model
    head = getattr(model, "lm_head", None) or body.embed_tokens.as_linear
    place: Any = np.array if on_host else mx.array
    return Network(
        embed=body.embed_tokens,
        enter=lambda ids: [place(body.embed_tokens(ids)) * traits.embedding_gain],
        layer=lambda number, stream, spans: layers[number](stream, spans),
        halves=layers,
        place=place,
        leave=lambda stream: body.norm(mx.array(stream[0])),
        head=lambda hidden: head(hidden) / traits.logit_divisor,
        make_cache=lambda: [make() for make in caches],
        layers=args.num_hidden_layers,
        vocabulary=args.vocab_size,
        context=args.max_position_embeddings,
    )
