"""What hosts say to each other. Arrays of activations follow these messages on the ring."""

import msgspec

from deltafin.daemon.protocol import Refused
from deltafin.daemon.protocol.leases import Step, WidePass


class _Tagged(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Load(_Tagged, frozen=True):
    model: str
    spine: str
    fingerprint: str


class Multiply(_Tagged, frozen=True):
    """Answered with [rows, the host's rows of these matrices]."""

    matrices: list[int]
    """Their places in `Weights.matrices`."""


class LookUp(_Tagged, frozen=True):
    """Answered with the rows that the host has, in this order."""

    matrix: int
    columns: int
    ids: list[int]


class Apply(_Tagged, frozen=True):
    """Answered with the output of each of these experts that the host has, in this order."""

    layer: int
    ids: bytes
    """[rows, top_k], as uint16."""


class Rest(_Tagged, frozen=True):
    """No pass is coming, so nothing is to be read ahead."""


class Unload(_Tagged, frozen=True):
    pass


Task = Load | Multiply | LookUp | Apply | Rest | Unload


class Soon(_Tagged, frozen=True):
    """Experts that a router has chosen."""

    units: list[int]


class RouteHint(_Tagged, frozen=True, tag="Routed"):
    """For the daemon's guesses."""

    step: Step


class WidthHint(_Tagged, frozen=True):
    """For the daemon's eviction."""

    wide: WidePass


class Used(_Tagged, frozen=True):
    """A pass's routes, for the daemon's heat."""

    layers: list[int]
    top_k: int
    ids: bytes


class Abandoned(_Tagged, frozen=True):
    """The pass has failed, so what it announced will not be used."""


Hint = Soon | RouteHint | WidthHint | Used | Abandoned
"""It needs no answer, and travels with the next order."""


class Order(_Tagged, frozen=True):
    task: Task
    hosts: list[int]
    """Those that have a part in it. The others only pass it on."""
    shape: tuple[int, int] | None = None
    """Of the activations that follow."""
    hints: list[Hint] = []


class HostResult(msgspec.Struct, frozen=True, array_like=True):
    """One host's answer."""

    host: int
    values: int = 0
    delivered: dict[str, int] = {}
    """Bytes of weights by tier, since its last answer."""
    notes: list[str] = []
    error: Refused | None = None
    environment: str = ""
    """After `Load`: this host's config, back end and versions."""


class HostReply(_Tagged, frozen=True, tag="Answer"):
    """The parts' values follow, end to end."""

    parts: list[HostResult]
