"""The tensor names of OLMoE."""

from deltafin.tiers.catalog.layouts.layout import Config, Layout, count, decoder, either_naming


def layout(config: Config) -> Layout:
    return decoder(
        config,
        experts=count(config, "num_experts"),
        top_k=count(config, "num_experts_per_tok"),
        expert=either_naming("mlp"),
    )
