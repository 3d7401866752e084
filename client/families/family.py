"""What a family gives the rest of the client."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from deltafin.client.arrays import Array
from deltafin.client.blocks.layer import Halves, Stream
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.backend import Backend
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.text.chat import ChatFormat
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.weights.places import Split

RoutedLayer = tuple[int, Any, Split]
"""A layer's number, mlx-lm's module for its experts, and how an expert's tensors divide."""


@dataclass(frozen=True)
class Network:
    """An mlx-lm model on store-backed modules, taken apart so that a pass can halt at any layer."""

    embed: Callable[[mx.array], mx.array]
    """The embedding's rows as they are stored."""
    enter: Callable[[mx.array], Stream]
    """From ids [1, rows]."""
    layer: Callable[[int, Stream, list[SequenceRows]], Stream]
    halves: Sequence[Halves]
    """The same layers, for those who need them in two halves. Empty if they have none."""
    place: Callable[[Array], Any]
    """Makes a part of the stream from values on the host."""
    leave: Callable[[Stream], mx.array]
    """To the head's input."""
    head: Callable[[mx.array], mx.array]
    make_cache: Callable[[], list[Cache]]
    layers: int
    vocabulary: int
    context: int
    limits: Sequence[str] = ()
    """What is off for this model and why, for its user."""


@dataclass(frozen=True)
class Family:
    stock: Callable[[dict[str, Any]], Any]
    """mlx-lm's model for a config.json. Its weights are lazy, and never evaluated."""
    footprint: Callable[[Any, Backend], Footprint]
    """Of that model, on that back end."""
    fit: Callable[[Any, dict[str, mx.array], Runtime], list[RoutedLayer]]
    """Gives that model its tensors, or raises. `build` starts with it; alone it reads no weight."""
    build: Callable[[Any, dict[str, mx.array], Runtime], Network]
    """From that model and its resident tensors."""
    chat: Callable[[Path, Tokenizer], ChatFormat]
    note: str = ""
    """What its user is told of it. Nothing for a tuned one."""
