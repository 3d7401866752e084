"""Qwen3-MoE: queries and keys that are normed by head, and perhaps some dense layers."""

from typing import Any

from mlx_lm.models import qwen3_moe

from deltafin.client.families import rotary
from deltafin.client.families.configs import require
from deltafin.client.families.family import Family
from deltafin.client.text.qwen3_chat import Qwen3Chat


def _stock(config: dict[str, Any]) -> Any:
    require(config, use_sliding_window=False)
    config = {"num_experts": config.get("num_local_experts")} | config
    return rotary.frame(qwen3_moe, config, rotary.Traits(renormalizes=config["norm_topk_prob"]))


FAMILY = Family(_stock, rotary.footprint, rotary.build, Qwen3Chat)
