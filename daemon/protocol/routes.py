"""The messages that tell the daemon which experts a client's router chose."""

import msgspec

from deltafin.daemon.protocol.base import Count, Message

ID = "<u2"
WEIGHT = "<f4"


class Routed(msgspec.Struct, frozen=True, array_like=True):
    """Rows of one pass. Without `requests` they are no tokens, and count only as heat."""

    layers: list[Count]
    top_k: Count
    ids: bytes
    """[rows, layers, top_k] of `ID`."""
    weights: bytes = b""
    """The same shape of `WEIGHT`."""
    step: Count = 0
    """The number of the pass."""
    requests: list[Count] = []
    positions: list[Count] = []
    rejected: list[Count] = []
    """The rows that were drafts, and wrong."""


class Record(Message, frozen=True):
    passes: list[Routed]
    trace: str = "off"
    """`off`, `buffered` or `sync`."""
    trace_path: str | None = None


class Flush(Message, frozen=True):
    """Answered once all that was recorded before it is counted and written."""


class Flushed(Message, frozen=True):
    problem: str | None = None
    """Why the trace is incomplete."""
