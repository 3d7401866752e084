"""Qwen3-MoE: queries and keys that are normed by head, and perhaps some dense layers."""

from typing import Any

from mlx_lm.models import qwen3_moe

from deltafin.client.families import rotary
from deltafin.client.families.configs import require
from deltafin.client.families.family import Family
from deltafin.client.text.formats.qwen3 import Qwen3Chat


def _stock(config: dict[str, Any]) -> Any:
    require(config, use_sliding_window=False, attention_bias=False)
    # What transformers takes where a key is absent or null.
    defaults = {
        "num_experts": config.get("num_local_experts"),
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "mlp_only_layers": [],
    }
    config = config | {key: value for key, value in defaults.items() if config.get(key) is None}
    return rotary.frame(qwen3_moe, config, rotary.Traits(renormalizes=config["norm_topk_prob"]))


FAMILY = Family(_stock, rotary.footprint, rotary.fit, rotary.build, Qwen3Chat)
