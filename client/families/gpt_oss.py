"""gpt-oss: attention with sinks, windows in every other layer, and clamped experts with biases."""

from collections.abc import Mapping
from typing import Any

from mlx_lm.models import gpt_oss

from deltafin.client.arrays import Array
from deltafin.client.families import rotary
from deltafin.client.families.configs import require
from deltafin.client.families.family import Family
from deltafin.client.families.splitting import named
from deltafin.client.kernels.backend import Activation, Expert
from deltafin.client.kernels.formats import weight_in
from deltafin.client.text.formats.harmony import HarmonyChat
from deltafin.tiers.catalog.layouts.layout import count

_LIMIT, _ALPHA = 7.0, 1.702


def _split(tensors: Mapping[str, Array]) -> Expert:
    if "gate_up_proj_blocks" not in tensors:
        return named(tensors)
    return Expert(weight_in(tensors, "gate_up_proj"), None, weight_in(tensors, "down_proj"))


def _stock(config: dict[str, Any]) -> Any:
    require(config, swiglu_limit=_LIMIT, swiglu_alpha=_ALPHA, tie_word_embeddings=False)
    sizes = {"sliding_attention": count(config, "sliding_window", 128), "full_attention": 0}
    traits = rotary.Traits(
        router="router",
        experts="experts",
        split=_split,
        activation=Activation(limit=_LIMIT, alpha=_ALPHA),
        windows=[sizes[kind] for kind in config.get("layer_types") or sizes],
    )
    return rotary.frame(gpt_oss, config, traits)


FAMILY = Family(_stock, rotary.footprint, rotary.fit, rotary.build, HarmonyChat)
