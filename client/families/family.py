"""What a family gives the rest of the client."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from deltafin.client.blocks.parts import Parts
from deltafin.client.planning import Footprint
from deltafin.client.text.chat import ChatFormat
from deltafin.client.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Network:
    """An mlx-lm model on store-backed modules. The head is apart: most rows need no logits."""

    body: Callable[[mx.array, list[Any]], mx.array]
    head: Callable[[mx.array], mx.array]
    make_cache: Callable[[], list[Any]]
    layers: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Family:
    stock: Callable[[dict[str, Any]], Any]
    """mlx-lm's model for a config.json. Its weights are lazy, and never evaluated."""
    footprint: Callable[[Any, str], Footprint]
    """Of that model, on the back end of that name."""
    build: Callable[[Any, dict[str, mx.array], Parts], Network]
    """From that model and its resident tensors."""
    chat: Callable[[Path, Tokenizer], ChatFormat]
