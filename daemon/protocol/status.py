"""The daemon's report on itself."""

import msgspec

from deltafin.daemon.protocol.activity import Activity, TimeShares
from deltafin.daemon.protocol.base import Message
from deltafin.daemon.protocol.jobs import JobState
from deltafin.tiers.drives.health import Health


class Status(Message, frozen=True):
    pass


class Listen(Message, frozen=True):
    """Has the daemon serve other hosts, or no longer. It is answered with a `Report`."""

    address: str | None


class Rank(msgspec.Struct, frozen=True):
    """The guesses of one rank, whether or not they were read."""

    right: int
    judged: int


class ModelReport(msgspec.Struct, frozen=True):
    """Of a model that was used since the daemon started. The counts run from then."""

    id: str
    name: str
    clients: int
    memory_bytes: int
    """Of its units in memory."""
    expert_bytes: int
    """The part of those that is not spine."""
    experts_in_memory: list[int]
    """Their places among the model's experts, counted layer by layer."""
    expert_uses: dict[str, int]
    """By the tier that each came from. One that was guessed counts where it was read."""
    bytes_used: dict[str, int]
    """Likewise, of experts and spine together."""
    guesses_read: int
    guesses_used: int
    refilled: int
    """Experts that were read into unused memory for their heat."""
    precision: dict[str, list[Rank]]
    """For `lookahead` and for `traces`, the best rank first."""
    recent_uses: dict[str, int] = {}
    """Those of `expert_uses` that fell in the last seconds."""
    routed: list[tuple[int, list[int]]] = []
    """Each layer that was routed in the last seconds, with its latest experts."""
    loads: list[TimeShares] = []
    """Of each client that is at work."""


class RequestReport(Activity, frozen=True):
    pid: int | None
    model: str


class ClientReport(msgspec.Struct, frozen=True):
    pid: int | None
    model: str
    leases: int
    is_job: bool


class RemoteReport(msgspec.Struct, frozen=True):
    """Another host that has asked for something. The counts run from the listener's start."""

    name: str
    """What its key was allowed as."""
    host: str
    models: list[str]
    """Those that it is reading now."""
    units_sent: int
    bytes_sent: int
    under_way: int
    idle_s: float


class ListenerReport(msgspec.Struct, frozen=True):
    address: str
    key: str = ""
    """This host's public key."""
    allowed: int = 0
    """How many keys may connect."""
    refused: int = 0
    """Connections that came with another key."""
    clients: list[RemoteReport] = []
    problem: str | None = None
    """Why it does not listen, or admits nobody."""


class Report(Message, frozen=True):
    pid: int
    uptime_s: float
    memory_setting: int | None
    memory_budget: int
    memory_used: int
    clients: int
    leases: int
    reads: int
    """Those under way."""
    units_read: dict[str, int]
    bytes_read: dict[str, int]
    models: list[ModelReport] = []
    connected: list[ClientReport] = []
    jobs: list[JobState] = []
    drives: list[Health] = []
    listener: ListenerReport | None = None
    requests: list[RequestReport] = []
    rates: dict[str, float] = {}
    """Bytes read a second lately, by tier."""
    drive_rates: dict[str, float] = {}
    """Likewise, by the drive's path. Jobs' reads count too."""
