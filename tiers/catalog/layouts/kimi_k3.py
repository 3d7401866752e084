"""The tensor names of Kimi K3 and K3.1: Kimi Linear's, beside a vision tower."""

from deltafin.tiers.catalog.layouts import kimi_linear
from deltafin.tiers.catalog.layouts.layout import Config, Layout

TOWER_PARTS = ("vision_tower.", "mm_projector.")


def layout(config: Config) -> Layout:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    return kimi_linear.layout(text, "language_model.", TOWER_PARTS)
