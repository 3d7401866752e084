"""How a family's tensor names say which unit each tensor belongs to."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from deltafin.tiers.errors import ModelError

Config = Mapping[str, Any]

ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
GLU = ("gate_proj", "up_proj", "down_proj")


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
    expert; where `id` is not matched, the experts are stacked along the first axis."""
    matrices: tuple[str, ...]
    """The rests that are large matrices, in the order in which a pass uses them."""
    embedding: str
    head: str
    """Equal to `embedding` where the two are tied."""
    skipped: tuple[str, ...] = ()
    """Prefixes of tensors that text generation does not use."""

    def is_wanted(self, name: str) -> bool:
        return not name.startswith(self.skipped)


def decoder(
    config: Config,
    *,
    experts: int,
    top_k: int,
    expert: str,
    matrices: Iterable[str] = ATTENTION,
    has_experts: Callable[[int], bool] = lambda _: True,
    is_tied: bool = False,
    root: str = "",
    skipped: tuple[str, ...] = (),
) -> Layout:
    """The layout of a decoder as transformers names it, below `root`.

    `matrices` are modules, and `is_tied` holds where config.json is silent.
    """
    layers = count(config, "num_hidden_layers")
    is_tied = config.get("tie_word_embeddings", is_tied)
    embedding, head = f"{root}model.embed_tokens.weight", f"{root}lm_head."
    return Layout(
        layers=layers,
        expert_layers=tuple(filter(has_experts, range(layers))),
        experts=experts,
        top_k=top_k,
        layer=re.compile(re.escape(root) + r"model\.layers\.(\d+)\.(.+)"),
        expert=re.compile(expert),
        matrices=tuple(f"{name}.weight" for name in matrices),
        embedding=embedding,
        head=embedding if is_tied else f"{head}weight",
        skipped=(*skipped, head) if is_tied else skipped,
    )


def either_naming(block: str) -> str:
    """Matches a block's experts as transformers numbers or stacks them, and as mlx-lm does."""
    return rf"{block}\.(?:experts(?:\.(?P<id>\d+))?|switch_mlp)\.(?P<part>.+)"


def count(
    config: Config, key: str, default: int | None = None, least: int = 1, most: int = 1_000_000
) -> int:
    """A whole number from config.json."""
    value = config.get(key, default)
    if type(value) is not int or not least <= value <= most:
        raise ModelError(f"config.json has no usable {key}: download the checkpoint again.")
    return value
