"""Rotary scaling as config.json asks for it, also where mlx-lm passes over a part."""

import math
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.rope_utils import initialize_rope

from deltafin.tiers.installed.architecture import scaled_context

# Not `longrope`, for which mlx-lm takes the long factors at every length.
_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


def scaled_rope(args: Any, width: int) -> tuple[Any, int]:
    """The module for heads of that width, and the context that it reaches."""
    context = args.max_position_embeddings
    given = {key: value for key, value in args.rope_scaling.items() if value is not None}
    kind = given.get("type") or given.get("rope_type", "default")
    if kind not in _KINDS:
        raise ValueError(f"rope_scaling {kind} is not supported")
    scaling = {"original_max_position_embeddings": context} | given
    is_traditional = getattr(args, "rope_traditional", False)
    rope: Any = initialize_rope(width, args.rope_theta, is_traditional, scaling, context)
    if kind != "yarn":
        return rope, context
    rope.mscale = scaling.get("attention_factor", rope.mscale)
    if not scaling.get("truncate", True):
        rope._freqs = _unrounded_yarn(width, args.rope_theta, scaling)
    return rope, scaled_context(context, scaling)


def _unrounded_yarn(width: int, theta: float, scaling: dict[str, Any]) -> mx.array:
    """Positions to a radian, by pair. mlx-lm rounds the ramp's ends, and gpt-oss does not."""

    def pair_that_turns(times: float) -> float:
        positions = scaling["original_max_position_embeddings"] / (2 * math.pi * times)
        return width / 2 * math.log(positions, theta)

    fast = max(pair_that_turns(scaling.get("beta_fast", 32)), 0)
    slow = min(pair_that_turns(scaling.get("beta_slow", 1)), width - 1)
    pairs = np.arange(width // 2)
    slowing = np.interp(pairs, [fast, slow], [1, 1 / scaling["factor"]])
    return mx.array((theta ** (2 * pairs / width) / slowing).astype(np.float32))
