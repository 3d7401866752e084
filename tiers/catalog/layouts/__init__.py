"""Each tuned family's tensor names, found by the `model_type` in config.json."""

from collections.abc import Callable

from deltafin.tiers.catalog.layouts import (
    gpt_oss,
    granite,
    kimi_k3,
    kimi_linear,
    mixtral,
    olmoe,
    qwen3,
)
from deltafin.tiers.catalog.layouts.layout import Config, Layout
from deltafin.tiers.catalog.layouts.surveyed import parse_survey
from deltafin.tiers.catalog.methods import check_method
from deltafin.tiers.catalog.quantized import check_quantization
from deltafin.tiers.errors import ModelError

_LAYOUTS: dict[str, Callable[[Config], Layout]] = {
    "gpt_oss": gpt_oss.layout,
    "granitemoe": granite.layout,
    "kimi_k3": kimi_k3.layout,
    "kimi_k31": kimi_k3.layout,
    "kimi_linear": kimi_linear.layout,
    "mixtral": mixtral.layout,
    "olmoe": olmoe.layout,
    "qwen3_moe": qwen3.layout,
}
_MOONSHOT = "compressed-tensors mxfp4-pack-quantized"
_PUBLISHED_IN = {"gpt_oss": "mxfp4", "kimi_k3": _MOONSHOT, "kimi_k31": _MOONSHOT}


def is_tuned(config: Config) -> bool:
    return str(config.get("model_type")) in _LAYOUTS


def check_config(config: Config, name: str) -> None:
    """Refuses what config.json alone shows to be unsupported."""
    family, text = str(config.get("model_type")), config.get("text_config")
    merged = {**(text if isinstance(text, dict) else {}), **config}
    tables = (merged, *(each for each in merged.values() if isinstance(each, dict)))
    if not is_tuned(config) and not any("expert" in key for table in tables for key in table):
        raise ModelError(
            f"{name} is a dense model ({family}): Deltafin runs mixture-of-experts models."
        )
    check_quantization(config, name)
    check_method(merged, name, _PUBLISHED_IN.get(family))


def layout_for(config: Config, name: str, surveyed: bytes | None = None) -> Layout:
    """`surveyed` is the stored layout, which only a model without a tuned family needs."""
    check_config(config, name)
    if is_tuned(config):
        return _LAYOUTS[config["model_type"]](config)
    return parse_survey(surveyed, name).layout()
