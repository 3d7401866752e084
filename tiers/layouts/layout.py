"""How a family's tensor names say which unit each tensor belongs to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from deltafin.tiers.errors import ModelError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """One checkpoint's naming. A tensor that no field claims is resident."""

    layers: int
    expert_layers: tuple[int, ...]
    experts: int
    top_k: int
    """How many of a layer's experts a token uses."""
    layer: re.Pattern[str]
    """Matches a layer's tensor; the groups are its layer and the rest of its name."""
    expert: re.Pattern[str]
    """Matches such a rest. The group `part` names the tensor within its expert, and `id` the
    expert; without `id`, the experts are stacked along the first axis."""
    matrices: tuple[str, ...]
    """The rests that are large matrices, in the order in which a pass uses them."""
    embedding: str
    head: str
    """Equal to `embedding` where the two are tied."""
    skipped: tuple[str, ...] = ()
    """Prefixes of tensors that text generation does not use."""

    def is_wanted(self, name: str) -> bool:
        return not name.startswith(self.skipped)


def count(
    config: Config, key: str, default: int | None = None, least: int = 1, most: int = 1_000_000
) -> int:
    """A whole number from config.json."""
    value = config.get(key, default)
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"config.json has no usable {key}: download the checkpoint again.")
    return value
