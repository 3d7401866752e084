"""Granite MoE: stacked experts, and multipliers on the embedding and the logits."""

from typing import Any

from mlx_lm.models import granitemoe

from deltafin.client.families import rotary
from deltafin.client.families.family import Family
from deltafin.client.text.formats.granite import GraniteChat


def _stock(config: dict[str, Any]) -> Any:
    traits = rotary.Traits(
        block="block_sparse_moe",
        router="router.layer",
        embedding_gain=config["embedding_multiplier"],
        residual_gain=config["residual_multiplier"],
        logit_divisor=config["logits_scaling"],
    )
    return rotary.frame(granitemoe, config, traits)


FAMILY = Family(_stock, rotary.footprint, rotary.fit, rotary.build, GraniteChat)
