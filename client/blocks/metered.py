"""Puts a block's time on the meter."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from deltafin.client.profile import Meter, Phase

Block = Callable[..., mx.array]


def metered(block: Block, meter: Meter, phase: Phase) -> Block:
    """On a GPU, work that is still queued counts for the block that next waits."""

    def call(*args: Any, **kwargs: Any) -> mx.array:
        before = meter.switch(phase)
        result = block(*args, **kwargs)
        meter.switch(before)
        return result

    return call
