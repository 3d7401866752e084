"""OLMoE: a softmax over all experts, and queries and keys that are normed across their heads."""

from typing import Any

from mlx_lm.models import olmoe

from deltafin.client.families import rotary
from deltafin.client.families.configs import require
from deltafin.client.families.family import Family
from deltafin.client.text.template_chat import TemplateChat

# Those of transformers. The first release's config.json has no epsilon.
_DEFAULTS = {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "norm_topk_prob": False}


def _stock(config: dict[str, Any]) -> Any:
    require(config, clip_qkv=None)
    config = _DEFAULTS | config
    return rotary.frame(olmoe, config, rotary.Traits(renormalizes=config["norm_topk_prob"]))


FAMILY = Family(_stock, rotary.footprint, rotary.fit, rotary.build, TemplateChat)
