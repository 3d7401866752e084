"""Reads what mlx-lm would ignore in a config.json. A fault is a ValueError."""

from typing import Any


def require(config: dict[str, Any], **supported: object) -> None:
    """Each key must be absent or have that value."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} {config[key]} is not supported")


def with_rotary_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Since version 5, transformers saves the rotary settings in one table."""
    if rope := config.get("rope_parameters"):
        scaling = None if rope.get("rope_type", "default") == "default" else rope
        return {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling} | config
    return config
