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
    _check_method(merged, _PUBLISHED_IN.get(family), name)
    return _LAYOUTS[family](config)


def _check_method(config: Config, published: str | None, name: str) -> None:
    """Other tools' formats, whose tensor names would only look like a damaged checkpoint's."""
    table = config.get("quantization_config")
    if not isinstance(table, dict) or config.get("quantization"):
        return
    if (method := table.get("quant_method")) == "compressed-tensors":
        method = f"{method} {table.get('format')}"
    if method not in (None, published):
        raise ModelError(
            f"{name} is quantized with {method!s:.60}, which is not supported: use the original "
            "checkpoint, or one that `mlx_lm.convert -q` wrote."
        )
