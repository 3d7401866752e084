"""Reads what mlx-lm would ignore in a config.json. A fault is a ValueError."""

from typing import Any

UNSTATED_CONTEXT = 131_072
"""mlx-lm needs none. This is what transformers takes for Mixtral and gpt-oss."""


def require(config: dict[str, Any], **supported: object) -> None:
    """Each key must be absent, null, or have that value."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"{key} {config[key]} is not supported")


def check_top_k(top_k: int, experts: int) -> None:
    if not 1 <= top_k <= experts:
        raise ValueError(f"it picks {top_k} of {experts} experts")


def with_rotary_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Since version 5, transformers saves the rotary settings in one table."""
    rope = config.get("rope_parameters") or {}
    require(config, partial_rotary_factor=1)
    require(rope, partial_rotary_factor=1)
    is_scaled = (rope.get("type") or rope.get("rope_type", "default")) != "default"
    found = {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope if is_scaled else None}
    return config | {key: value for key, value in found.items() if value and not config.get(key)}
