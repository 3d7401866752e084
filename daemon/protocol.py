"""The messages between clients and the daemon, and how a client finds it."""

import enum
from typing import Annotated, Literal, TypeVar

import msgpack
import msgspec

from deltafin.tiers import errors
from deltafin.tiers.home import Home
from deltafin.tiers.locks import is_locked
from deltafin.tiers.names import Hub

VERSION = 1
LARGEST_REQUEST = 4_000_000

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Body = TypeVar("Body")


class Address(msgspec.Struct, frozen=True):
    """What a running daemon publishes in its home. Every version keeps these fields."""

    version: int
    pid: int
    epoch: str
    socket: str


def find_daemon(home: Home) -> Address | None:
    """The daemon that holds the home's lock, once it listens."""
    address = read_address(home)
    return address if address and is_locked(home.lock) else None


def read_address(home: Home) -> Address | None:
    try:
        return msgspec.json.decode(home.address.read_bytes(), type=Address)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise errors.DaemonError(
            f"Cannot look into {home.run} ({error.strerror}): set DELTAFIN_HOME to your own folder."
        ) from error


class Urgency(enum.IntEnum):
    """The order of service."""

    NOW = 0
    """The client waits for it. Only these may use its reserve."""
    SOON = 1
    """The client has other work first."""
    AHEAD = 2
    """The spine, ahead of the computation."""


class Message(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Open(Message, frozen=True):
    model: str
    """A repo, or a folder's absolute path."""
    endpoint: str
    token: str | None = None

    @property
    def hub(self) -> Hub:
        return Hub(self.endpoint, self.token)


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


class Close(Message, frozen=True):
    pass


class Status(Message, frozen=True):
    pass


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


JobRequest = Setup | Verify | Remove
Request = Open | Reserve | Ask | Close | Status | JobRequest


class Opening(Message, frozen=True):
    """How many of the shards' headers are read."""

    done: int
    total: int


class Opened(Message, frozen=True):
    id: str
    family: str
    folder: str
    """Holds the catalog, config and tokenizer."""
    slot_size: int
    absent_spine: list[int]
    absent_experts: int


class Plan(Message, frozen=True):
    """How the cache is divided for one model, in bytes."""

    cache: int
    pinned: int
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


class Refused(Message, frozen=True):
    kind: str
    """The name of a class in `deltafin.tiers.errors`."""
    message: str

    @classmethod
    def of(cls, error: errors.DeltafinError) -> "Refused":
        kind = next(c for c in type(error).__mro__ if c.__module__ == errors.__name__)
        return cls(kind.__name__, str(error))

    def error(self) -> errors.DeltafinError:
        kinds = {kind.__name__: kind for kind in errors.DeltafinError.__subclasses__()}
        return kinds.get(self.kind, errors.DaemonError)(self.message)


class Unknown(Message, frozen=True):
    """The request was meant for another daemon, or names a client that this one does not know."""


Reply = Opening | Opened | Plan | Update | Report | SetupPlan | Progress | Done | Refused | Unknown


def encode(epoch: str, message: Message) -> bytes:
    body = msgspec.to_builtins(message)
    # A sentence can quote a file's invalid text.
    return bytes(msgpack.packb([VERSION, epoch, body], unicode_errors="replace"))


def decode_request(data: bytes) -> tuple[str, Request]:
    return _decode(data, Request)  # type: ignore[arg-type]


def decode_reply(data: bytes) -> tuple[str, Reply]:
    return _decode(data, Reply)  # type: ignore[arg-type]


def version_mismatch(theirs: object) -> errors.DaemonError:
    return errors.DaemonError(
        f"The daemon and the client speak different protocols ({theirs} and {VERSION}): "
        "run `deltafind stop`, then use one release for both."
    )


def _decode(data: bytes, kind: type[Body]) -> tuple[str, Body]:
    try:
        version, epoch, body = msgpack.unpackb(data)
        if version == VERSION:
            return str(epoch), msgspec.convert(body, kind)
    except (TypeError, ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise errors.DaemonError(f"A message is malformed ({error}).") from error
    raise version_mismatch(version)
