"""The tensor names of Granite MoE, whose experts are stacked."""

import re

from deltafin.tiers.layouts.layout import Config, Layout, count


def layout(config: Config) -> Layout:
    layers = count(config, "num_hidden_layers")
    tied = config.get("tie_word_embeddings", True)
    embedding = "model.embed_tokens.weight"
    return Layout(
        layers=layers,
        expert_layers=tuple(range(layers)),
        experts=count(config, "num_local_experts"),
        top_k=count(config, "num_experts_per_tok", default=2),
        layer=re.compile(r"model\.layers\.(\d+)\.(.+)"),
        # The `switch_mlp` names are those of a checkpoint that mlx-lm saved.
        expert=re.compile(
            r"block_sparse_moe\.(?P<part>(?:input_linear|output_linear|switch_mlp)\..+)"
        ),
        matrices=tuple(f"self_attn.{name}_proj.weight" for name in "qkvo"),
        embedding=embedding,
        head=embedding if tied else "lm_head.weight",
        skipped=("lm_head.",) if tied else (),
    )
