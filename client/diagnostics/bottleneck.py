"""Sets measured decoding beside the physical limit, and says what holds it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from deltafin.client.control.live_limit import NOTICEABLE
from deltafin.tiers.sizes import format_size

NEAR = 0.6
"""Of the limit."""


@dataclass(frozen=True)
class MeasuredDecoding:
    tokens: int
    tokens_per_s: float
    bytes_per_token: Mapping[str, int]
    """By the tier that they came from."""
    waiting: float
    """The share of the time in which the client waited for weights."""
    overhead_s: float = 0.0
    """Of a token's seconds, those in which it neither waited nor had a kernel at work."""


@dataclass(frozen=True)
class Bottleneck:
    tokens_per_s: float
    set_by: Literal["drive", "memory"]
    share: float
    cause: Literal["network", "drive", "memory", "computing"]
    """What holds the measured speed back, which need not be what sets the limit."""
    sentence: str


def find_limit(
    decoding: MeasuredDecoding, name: str, drives: float | None, memory: float
) -> Bottleneck:
    """A token takes at least as long as its reads, and as its weights' way through memory.

    `drives` and `memory` are bytes a second. Without drives, the weights are another machine's.
    """
    sizes = decoding.bytes_per_token
    drive_s, memory_s = sizes["drive"] / drives if drives else 0.0, sum(sizes.values()) / memory
    rate = 1 / max(drive_s, memory_s)
    share, is_waiting = decoding.tokens_per_s / rate, decoding.waiting >= NOTICEABLE
    limit = partial(Bottleneck, rate, "drive" if drive_s > memory_s else "memory", share)
    if is_waiting and not drives and sizes["drive"] + sizes["remote"]:
        said = "The network limits it: the weights come from another machine"
        return limit("network", f"{said}, and more memory here would keep more of them.")
    if is_waiting and sizes["remote"]:
        said = f"The network limits it: a token downloads {format_size(sizes['remote'])}"
        return limit("network", f"{said}, which `deltafin setup {name} --full` ends.")
    if drive_s > memory_s and (is_waiting or share >= NEAR):
        said = f"The drives limit it: a token reads {format_size(sizes['drive'])} from them"
        return limit("drive", f"{said}, so more memory or another drive would help.")
    if is_waiting and drive_s:
        said = f"Reads limit it: {decoding.waiting:.0%} of the time goes on waiting for weights"
        return limit("drive", f"{said}, so more memory would help.")
    if share >= NEAR:
        said = f"Memory bandwidth limits it: a token uses {format_size(sum(sizes.values()))}"
        return limit("memory", f"{said} of weights, so a faster drive would not help.")
    said = "Computing limits it: the weights arrive faster than they are multiplied"
    return limit("computing", f"{said}, so closing other busy programs may help.")
