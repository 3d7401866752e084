"""Each family's tensor names, found by the `model_type` in config.json."""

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


def layout_for(config: Config, name: str) -> Layout:
    family = str(config.get("model_type"))
    supported = ", ".join(_LAYOUTS)
    text = config.get("text_config")
    merged = {**(text if isinstance(text, dict) else {}), **config}
    if family not in _LAYOUTS:
        kind = "an unsupported" if any("expert" in key for key in merged) else "a dense"
        raise ModelError(
            f"{name} is {kind} model ({family}): "
            f"Deltafin runs mixture-of-experts models of the types {supported}."
        )
    check_quantization(config, name)
    check_method(merged, name, _PUBLISHED_IN.get(family))
    return _LAYOUTS[family](config)
