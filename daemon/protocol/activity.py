"""How far a running request has come."""

from typing import Literal

import msgspec

Phase = Literal["queued", "prompt", "thinking", "answer", "parked"]


class Activity(msgspec.Struct, frozen=True):
    label: str
    phase: Phase
    layer: int
    """Those that the pass under way is through."""
    layers: int
    read_tokens: int
    """Of the prompt, with those that saved state spared."""
    prompt_tokens: int
    output_tokens: int
    seconds_left: float | None
    """Until the first token, and after that at most until the last. None while it is unknown."""
    seconds_per_token: float | None
