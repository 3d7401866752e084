"""One small file for each model family, found by the `model_type` in config.json."""

from deltafin.client.families import (
    gpt_oss,
    granite,
    kimi_k3,
    kimi_k31,
    kimi_linear,
    mixtral,
    olmoe,
    qwen3,
)
from deltafin.client.families.family import Family

FAMILIES: dict[str, Family] = {
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite.FAMILY,
    "kimi_k3": kimi_k3.FAMILY,
    "kimi_k31": kimi_k31.FAMILY,
    "kimi_linear": kimi_linear.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen3_moe": qwen3.FAMILY,
}
