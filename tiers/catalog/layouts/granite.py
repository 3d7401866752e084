"""The tensor names of Granite MoE, whose experts are stacked."""

from deltafin.tiers.catalog.layouts.layout import Config, Layout, count, decoder


def layout(config: Config) -> Layout:
    return decoder(
        config,
        experts=count(config, "num_local_experts"),
        top_k=count(config, "num_experts_per_tok", default=2),
        # The `switch_mlp` names are those of a checkpoint that mlx-lm saved.
        expert=r"block_sparse_moe\.(?:switch_mlp\.|(?=(?:in|out)put_linear))(?P<part>.+)",
        is_tied=True,
    )
