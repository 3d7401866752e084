"""The tensor names of Kimi K3, whose experts are separate tensors."""

import re

from deltafin.tiers.layouts.layout import Config, Layout, count

_MATRICES = (
    # A layer has either the first line, which is KDA, or the second, which is MLA.
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "f_a", "f_b", "b")),
    *("self_attn.q_a_proj", "self_attn.q_b_proj", "self_attn.kv_a_proj_with_mqa"),
    *(f"self_attn.{name}_proj" for name in ("g", "g_a", "g_b", "o")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    "block_sparse_moe.routed_expert_down_proj",
    *(f"block_sparse_moe.shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    "block_sparse_moe.routed_expert_up_proj",
)


def layout(config: Config) -> Layout:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = count(text, "num_hidden_layers")
    dense = count(text, "first_k_dense_replace", default=0, least=0)
    every = count(text, "moe_layer_freq", default=1)
    tied = text.get("tie_word_embeddings", False)
    embedding = "language_model.model.embed_tokens.weight"
    unused = ("vision_tower.", "mm_projector.", "language_model.model.mtp")
    return Layout(
        layers=layers,
        expert_layers=tuple(layer for layer in range(dense, layers) if layer % every == 0),
        experts=count(text, "num_experts"),
        top_k=count(text, "num_experts_per_token", default=1),
        layer=re.compile(r"language_model\.model\.layers\.(\d+)\.(.+)"),
        expert=re.compile(r"block_sparse_moe\.experts\.(?P<id>\d+)\.(?P<part>.+)"),
        matrices=tuple(f"{name}.weight" for name in _MATRICES),
        embedding=embedding,
        head=embedding if tied else "language_model.lm_head.weight",
        skipped=(*unused, "language_model.lm_head.") if tied else unused,
    )
