"""Which experts a model's router can choose: what a trace must fit to be that model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from deltafin.tiers.installed.registry import CONFIG
from deltafin.tiers.installed.stored_layout import read_checked, read_layout
from deltafin.tiers.names.origin import ALIASES, is_repo


@dataclass(frozen=True)
class RouterShape:
    name: str
    config: str
    """A hash of config.json, by which a folder is known as a copy of a repo."""
    layers: tuple[int, ...]
    """Those with experts."""
    experts: int
    top_k: int

    @classmethod
    def of(cls, name: str, model_folder: Path) -> Self:
        digest = xxhash.xxh32_hexdigest(read_checked(model_folder, CONFIG))
        layout = read_layout(model_folder, name)
        return cls(name, digest, layout.expert_layers, layout.experts, layout.top_k)

    def answers_to(self, name: str, config: str | None) -> bool:
        """Two repos may share a config.json and route differently. A folder's name says nothing."""
        name = ALIASES.get(name, name)
        if name == self.name:
            return True
        return config == self.config and not (is_repo(name) and is_repo(self.name))
