"""Decides how a prompt goes through the model, and where its rows wait. No I/O."""

from dataclasses import dataclass

from deltafin.client.footprint import Footprint

FEWEST_ROWS = 16
CHUNK_SHARE = 4
"""A chunk may take this part of the free memory."""
WHOLE_SHARE = 2
"""And a prompt that goes whole, this part."""
SHORT_CHUNK = 1024
"""Where a further chunk costs no read, a longer one would only take the waiting rows' memory."""


@dataclass(frozen=True)
class PromptPlan:
    chunk: int
    """The most rows that are computed at once."""
    rows: int = 0
    """That go through each layer before any goes on. 0 if each chunk is a pass of its own."""
    in_memory: int = 0
    """Of those, how many wait in memory: all, or whole chunks."""
    holds_spine: bool = False
    """Whether a layer's streamed spine is copied, so that its chunks read it once."""
    size: int = 0
    """The bytes beyond the caches and a chunk."""
    waiting: int = 0
    """For each row."""

    @property
    def file_size(self) -> int:
        return (self.rows - self.in_memory) * self.waiting


@dataclass(frozen=True)
class PromptRoom:
    """In bytes."""

    memory: int
    """What is free, counting the cache."""
    disk: int
    most_waiting: int | None = None
    """In memory."""
    spine: int | None = None
    """What it takes to hold any one layer's. None where that would not help."""


def chunk_within(footprint: Footprint, rows: int, positions: int, free: int, granted: int) -> int:
    """`granted` is the memory that the client has anyway."""
    room = max(granted, min(free, footprint.working(positions, 0) + free // CHUNK_SHARE))
    return min(rows, max(FEWEST_ROWS, footprint.rows_within(room, positions)))


def whole_within(
    footprint: Footprint,
    rows: int,
    chunk: int,
    positions: int,
    taps: int,
    space: PromptRoom,
    is_begun: bool = False,
) -> PromptPlan:
    """As many of the rows as can go together, in chunks of at most `chunk`.

    If their work `is_begun`, they may take more than their share to stay together.
    """
    caches = footprint.working(positions, 0)
    room = min(space.memory - caches, space.memory // WHOLE_SHARE)
    holds = space.spine is not None and space.spine <= room // 4
    spine = (space.spine or 0) * holds
    chunk = min(chunk, SHORT_CHUNK) if holds else chunk
    fixed = spine + footprint.working(positions, chunk) - caches
    if is_begun:
        room = min(space.memory - caches, max(room, fixed + rows * footprint.routed))
    room = max(0, room - fixed)
    waiting = footprint.waiting + taps * footprint.residual
    most_waiting = room if space.most_waiting is None else min(room, space.most_waiting)

    def in_memory(count: int) -> int:
        most = min(most_waiting, room - count * footprint.routed) // waiting
        return count if most >= count else most // chunk * chunk

    rows = min(rows, room // footprint.routed)
    if rows - in_memory(rows) > space.disk // waiting and not is_begun:
        rows = in_memory(rows) + space.disk // waiting
    size = spine + rows * footprint.routed + in_memory(rows) * waiting
    return PromptPlan(chunk, rows, in_memory(rows), holds, size, waiting)
