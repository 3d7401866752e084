"""The messages of a client that uses a model: its reserve, its wants and its leases."""

import enum
from typing import Annotated

import msgspec

from deltafin.daemon.protocol.base import Count, Message
from deltafin.daemon.protocol.routes import Flush, Flushed, Record

STEP_ROWS = 16
"""Of a longer pass, a `Step` has the last rows."""
Rows = Annotated[list[list[Count]], msgspec.Meta(max_length=STEP_ROWS)]
WIDE_ROWS = 128
"""And so has a `WidePass`."""


class Urgency(enum.IntEnum):
    """The order of service."""

    NOW = 0
    """The client waits for it. Only these may use its reserve."""
    SOON = 1
    """The client has other work first."""
    AHEAD = 2
    """The spine, ahead of the computation."""


class Reserve(Message, frozen=True):
    slots: Count
    """How many units the client must be able to hold at once."""
    state: Count = 0
    """The bytes that the client plans to use for itself."""
    growth: Count = 0
    """How many of those it has yet to allocate."""
    device: Count | None = None
    """The most that its GPU can address, its state and the cache together."""
    memory: Count | None = None
    """The client's `--memory`."""
    prefetch: bool = True
    """Whether the daemon may guess for it."""
    experts_only: bool = False
    """It will want none of the spine, so none need be pinned for it."""
    readers: Count | None = None
    """Threads for each drive. The latest reserve decides for all of a model's clients."""
    window: Count = 0
    """How many experts it would like to have read ahead of their use, if more than usual."""


class Step(msgspec.Struct, frozen=True, array_like=True):
    """A layer has been routed. Each row is one token's experts, best first."""

    layer: Count
    chosen: Rows
    ahead: Rows = []
    """What the next layer's router makes of this layer's input."""
    is_final: bool = False
    """The next layer needs no guesses."""


class WidePass(msgspec.Struct, frozen=True, array_like=True):
    """A layer is routing many rows, so their shares tell which experts to keep, not their use."""

    layer: Count
    chosen: Annotated[list[list[Count]], msgspec.Meta(max_length=WIDE_ROWS)]
    """Without rows, it says that the layer's passes are narrow again."""


class Want(msgspec.Struct, frozen=True, array_like=True):
    ticket: Count
    """Comes back with each grant, which tells it from one for a want that was withdrawn."""
    urgency: Urgency
    units: list[Count]


class Ask(Message, frozen=True):
    """Everything about leases, applied in the order of the fields."""

    used: list[Count] = []
    release: list[Count] = []
    """Ends leases, and withdraws wants."""
    unmapped: list[Count] = []
    want: list[Want] = []
    hurry: list[Count] = []
    """Raises earlier wants to NOW."""
    wide: list[WidePass] = []
    steps: list[Step] = []
    reused: Count = 0
    """Bytes of the kept spine that were used again. Unlike `used`, they only count as a use."""


class Close(Message, frozen=True):
    pass


class Plan(Message, frozen=True):
    """How the cache is divided for one model, in bytes."""

    cache: int
    pinned: int
    """This and `experts` count the weights as the checkpoint has them, packed or not."""
    experts: int
    """For keeping experts between tokens. The rest of `cache` is for reads under way."""
    setting: int | None
    """The daemon's `--memory`."""
    budget: int
    """For all models: below `setting` where less is free."""
    available: int
    headroom: int


class Mapping(msgspec.Struct, frozen=True, array_like=True):
    segment: int
    address: str
    name: str
    size: int


class Grant(msgspec.Struct, frozen=True, array_like=True):
    unit: int
    ticket: int
    segment: int
    offset: int
    starts: list[int]
    tier: str
    keep: bool
    """Whether the client may hold it after use, until it is recalled."""
    size: int
    """Of the slot."""
    is_packed: bool = False
    """The unit then begins its slot, and `starts` says nothing."""


class Failure(msgspec.Struct, frozen=True, array_like=True):
    unit: int
    ticket: int
    message: str


class Update(Message, frozen=True):
    """Everything about leases, applied in the order of the fields."""

    mappings: list[Mapping] = []
    grants: list[Grant] = []
    failures: list[Failure] = []
    recall: list[int] = []
    unmap: list[int] = []
    notes: list[str] = []
    void: str | None = None
    """Why the client must make no more tokens with what it has loaded."""


LeaseRequest = Reserve | Ask | Record | Flush | Close
LeaseReply = Plan | Update | Flushed
