"""What an installed model's config and catalog say of it, without loading it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin.tiers.catalog.layouts.layout import Config
from deltafin.tiers.catalog.parameters import expert_parameters, spine_parameters
from deltafin.tiers.catalog.units import CATALOG, Catalog, Kind
from deltafin.tiers.installed.registry import CONFIG, parse_config
from deltafin.tiers.installed.stored_layout import read_checked, read_layout


@dataclass(frozen=True)
class Architecture:
    parameters: int
    active_parameters: int
    """The spine's, and those of the experts that one token uses."""
    layers: int
    expert_layers: int
    experts_per_layer: int
    experts_per_token: int
    context: int | None
    """None where the config states none."""
    spine_formats: list[str]
    expert_formats: list[str]
    """As the one above, the format of most parameters first."""
    spine_bytes: int


def read_architecture(model_folder: Path) -> Architecture:
    path = model_folder / CONFIG
    config = parse_config(read_checked(model_folder, CONFIG), str(path))
    layout = read_layout(model_folder, str(path))
    catalog = Catalog.load(model_folder / CATALOG)
    spine, expert = spine_parameters(catalog, config), expert_parameters(catalog, config)
    return Architecture(
        parameters=spine.total() + layout.experts * expert.total(),
        active_parameters=spine.total() + layout.top_k * expert.total(),
        layers=layout.layers,
        expert_layers=len(layout.expert_layers),
        experts_per_layer=layout.experts,
        experts_per_token=layout.top_k,
        context=context_of(config),
        spine_formats=_formats(spine),
        expert_formats=_formats(expert),
        spine_bytes=catalog.total_bytes - catalog.bytes_of(Kind.EXPERT),
    )


def _formats(parameters: Counter[str]) -> list[str]:
    return [name for name, _ in parameters.most_common()]


def context_of(config: Config) -> int | None:
    """As the families have it, which need MLX."""
    text = _table(config, "text_config") or config
    is_linear = config.get("model_type") == "kimi_linear"
    stated = text.get("model_max_length" if is_linear else "max_position_embeddings")
    if not isinstance(stated, int):
        return None
    return scaled_context(stated, _table(text, "rope_scaling") or _table(text, "rope_parameters"))


def scaled_context(stated: int, rope: dict[str, Any]) -> int:
    """YaRN may reach further: Qwen3's instructions add it, and leave the stated length as it is."""
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings") or stated
    is_yarn = (rope.get("type") or rope.get("rope_type")) == "yarn"
    if is_yarn and isinstance(factor, int | float) and isinstance(original, int | float):
        return max(stated, int(factor * original))
    return stated


def _table(config: Config, key: str) -> dict[str, Any]:
    table = config.get(key)
    return table if isinstance(table, dict) else {}
