"""The tensor names of Mixtral."""

from deltafin.tiers.catalog.layouts.layout import Config, Layout, count, decoder, either_naming


def layout(config: Config) -> Layout:
    return decoder(
        config,
        experts=count(config, "num_local_experts", default=8),
        top_k=count(config, "num_experts_per_tok", default=2),
        expert=either_naming("block_sparse_moe"),
    )
