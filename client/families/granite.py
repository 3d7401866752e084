"""Granite MoE: stacked experts, and multipliers on the embedding and the logits."""

from collections.abc import Mapping
from typing import Any

from mlx_lm.models import granitemoe

from deltafin.client.families import rotary
from deltafin.client.families.family import Family
from deltafin.client.families.splitting import named
from deltafin.client.kernels.backend import Expert, Weight
from deltafin.client.leases import Array
from deltafin.client.text.granite_chat import GraniteChat


def _split(tensors: Mapping[str, Array]) -> Expert:
    if (both := tensors.get("input_linear.weight")) is None:
        return named(tensors)
    half = len(both) // 2
    return Expert(Weight(both[:half]), Weight(both[half:]), Weight(tensors["output_linear.weight"]))


def _stock(config: dict[str, Any]) -> Any:
    traits = rotary.Traits(
        block="block_sparse_moe",
        router="router.layer",
        split=_split,
        embedding_gain=config["embedding_multiplier"],
        logit_divisor=config["logits_scaling"],
    )
    return rotary.frame(granitemoe, config, traits)


FAMILY = Family(_stock, rotary.footprint, rotary.build, GraniteChat)
