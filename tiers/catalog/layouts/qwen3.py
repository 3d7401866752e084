"""The tensor names of Qwen3-MoE, in which any layer may be dense."""

from deltafin.tiers.catalog.layouts.layout import (
    ATTENTION,
    GLU,
    Config,
    Layout,
    count,
    decoder,
    either_naming,
)


def layout(config: Config) -> Layout:
    every = count(config, "decoder_sparse_step", default=1)
    dense = config.get("mlp_only_layers")
    dense = dense if isinstance(dense, list) else []
    return decoder(
        config,
        # Version 5 of transformers saves it under the second name.
        experts=count(config, "num_experts", default=config.get("num_local_experts")),
        top_k=count(config, "num_experts_per_tok"),
        expert=either_naming("mlp"),
        matrices=(*ATTENTION, *(f"mlp.{name}" for name in GLU)),
        has_experts=lambda layer: layer not in dense and (layer + 1) % every == 0,
    )
