"""The tensor names of gpt-oss, whose experts are stacked."""

from deltafin.tiers.catalog.layouts.layout import Config, Layout, count, decoder


def layout(config: Config) -> Layout:
    return decoder(
        config,
        experts=count(config, "num_local_experts"),
        top_k=count(config, "num_experts_per_tok", default=4),
        expert=r"mlp\.experts\.(?P<part>.+)",
    )
