"""The messages of a job on the store."""

from typing import Literal

from deltafin.daemon.protocol.base import Count, Message
from deltafin.daemon.protocol.opening import Open


class Setup(Message, frozen=True):
    open: Open
    mode: Literal["full", "stream"] | None = None
    """None picks full if that fits."""
    layers: tuple[Count, Count] | None = None
    """The first and last layer whose experts a full install fetches."""
    rate_limit: Count | None = None
    dry_run: bool = False


class Verify(Message, frozen=True):
    open: Open
    repair: bool = False


class Remove(Message, frozen=True):
    open: Open


class SetupPlan(Message, frozen=True):
    mode: str
    bytes_to_fetch: int
    bytes_to_free: int
    """For a full install."""
    bytes_left_remote: int
    lacking: int
    """To be freed for the chosen mode."""
    free: int


class Progress(Message, frozen=True):
    """Of a job's present step, in bytes."""

    label: str
    done: int
    total: int


class Done(Message, frozen=True):
    lines: list[str] = []
    problems: list[str] = []


JobRequest = Setup | Verify | Remove
JobReply = SetupPlan | Progress | Done
