"""The messages of a job on the store."""

from typing import Literal

import msgspec

from deltafin.daemon.protocol.base import Count, Message
from deltafin.daemon.protocol.opening import Open
from deltafin.tiers.names.host_share import WHOLE, HostShare

EVERY_MODEL = "*"


class Setup(Message, frozen=True):
    open: Open
    mode: Literal["full", "stream"] | None = None
    """None picks full if that fits."""
    layers: tuple[Count, Count] | None = None
    """The first and last layer whose experts a full install fetches."""
    rate_limit: Count | None = None
    dry_run: bool = False
    drives: list[str] = []
    """Absolute paths, to be added first."""
    cap: Count | None = None
    """The most that a streaming install stores."""
    memory: Count | None = None
    """The client's setting, for the projection."""
    spine: str | None = None
    """The form to build, or `original` to delete every other. None leaves them as they are."""
    host_share: HostShare | None = None
    """What to install for a pool. None keeps the install's."""
    prune: bool = False
    """Deletes what is stored outside that share."""
    pack: bool = False
    """Packs what is stored plain, and builds a packed spine beside weights that lie elsewhere."""
    asks_first: bool = False
    """The job sends `Described`, and stores nothing until the client says `Proceed`."""


class Verify(Message, frozen=True):
    open: Open
    repair: bool = False
    refetch: bool = False
    """Fetches what no hash covers, to compare it."""
    is_unasked: bool = False
    """The daemon's own: it compares only what is unverified, and holds still for any chat."""


class FetchTower(Message, frozen=True):
    open: Open
    rate_limit: Count | None = None
    dry_run: bool = False
    is_setup: bool = False
    """It sends a plan, and waits for a network that is lost. An answer would rather fail."""


class Remove(Message, frozen=True):
    open: Open


class Import(Message, frozen=True):
    open: Open
    """The repo that the folder is taken for, or the folder itself."""
    path: str
    kind: Literal["shards", "upstream"]
    revision: str | None = None
    is_guess: bool = False
    convert: bool = False
    asks_first: bool = False


class _OnEveryModel(Message, frozen=True):
    @property
    def open(self) -> Open:
        return Open(EVERY_MODEL, "")


class ForgetImport(_OnEveryModel, frozen=True):
    path: str


class ChangeDrives(_OnEveryModel, frozen=True):
    action: Literal["add", "remove", "forget", "rebalance"]
    path: str = ""


class Warm(Message, frozen=True):
    open: Open
    units: list[Count] = []
    """The experts to fetch, the best first."""
    uses: list[Count] = []
    """If traces ranked them: every expert's uses there, in the order of their units."""
    convert: bool = False
    rate_limit: Count | None = None


class Described(Message, frozen=True):
    """Only a client knows whether it can run a model, and it is asked before the download."""

    name: str
    folder: str
    """Holds the catalog, config and tokenizer until the client has answered."""


class Proceed(Message, frozen=True):
    growth: Count | None = None
    """For a dry run: the bytes that the client would allocate to run the model."""


class SetupPlan(Message, frozen=True):
    mode: str
    bytes_to_fetch: int
    bytes_to_free: int
    """For a full install."""
    bytes_left_remote: int
    lacking: int
    """To be freed for the chosen mode."""
    free: int
    cap: int | None = None
    placed: dict[str, tuple[int, int]] = {}
    """With several drives, the bytes of spine and of experts that each is to hold."""
    volumes: dict[str, int] = {}
    """Where a full install does not fit, the room of each volume that would make it."""
    rate: float | None = None
    """Bytes a second from the remote, where that is known."""
    seconds_per_token: float | None = None
    """A dry run's projection, from the reads and `overhead_s`."""
    overhead_s: float = 0.0
    bytes_to_build: int = 0
    """Of the form that `spine` names."""
    host_share: HostShare = WHOLE
    bytes_outside_share: int = 0
    """Stored here, and of no use to this host. Counted as it was downloaded."""
    bytes_to_store: int = 0
    """What `bytes_to_fetch` come to on the drives, where they are packed."""
    bytes_to_copy: int = 0
    """From one drive to another, as moves and as replicas."""
    bytes_displaced: int = 0
    """Of other models' replicas."""


class Progress(Message, frozen=True):
    """Of a job's present step, in bytes."""

    label: str
    done: int
    total: int


class Done(Message, frozen=True):
    lines: list[str] = []
    problems: list[str] = []
    model: str | None = None
    """What an import has installed."""
    fetched: int = 0
    """How many experts a warming has stored."""
    mended: list[str] = []
    """The records that were found damaged and restored, as sentences."""


class JobState(msgspec.Struct, frozen=True):
    """A job at work, for `status`."""

    kind: str
    model: str
    label: str = ""
    done: int = 0
    total: int = 0


JobRequest = Setup | Verify | Remove | Import | ForgetImport | ChangeDrives | Warm | FetchTower
JobReply = Described | SetupPlan | Progress | Done
