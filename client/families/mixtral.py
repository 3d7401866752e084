"""Mixtral: a few large experts, and in some checkpoints a sliding window."""

from typing import Any

from mlx_lm.models import mixtral

from deltafin.client.families import rotary
from deltafin.client.families.family import Family
from deltafin.client.text.template_chat import OneSystemChat
from deltafin.tiers.catalog.layouts.layout import count


def _stock(config: dict[str, Any]) -> Any:
    window = count(config, "sliding_window") if config.get("sliding_window") else 0
    return rotary.frame(mixtral, config, rotary.Traits("block_sparse_moe", windows=[window]))


FAMILY = Family(_stock, rotary.footprint, rotary.fit, rotary.build, OneSystemChat)
