"""The messages between two hosts' daemons. `RemoteRequest` is all that another host can ask."""

from typing import Annotated

import msgspec

from deltafin.daemon.protocol.base import Count, Message, Refused, Unknown
from deltafin.tiers.names.addresses import LONGEST_NAME
from deltafin.tiers.sizes import KIB

LARGEST_REMOTE_REQUEST = 2 * KIB
CHUNK = 256 * KIB
"""The most bytes in a frame. Each is encrypted while the one before travels."""

Name = Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]
Spine = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9]{1,15}\Z")]


class Look(Message, frozen=True, forbid_unknown_fields=True):
    model: Name = ""
    """A repo, or the last part of a folder's path. Empty for the host's default."""
    spine: Spine = "original"
    is_tower: bool = False


class FetchFile(Message, frozen=True, forbid_unknown_fields=True):
    loan: Name
    name: Name


class FetchUnit(Message, frozen=True, forbid_unknown_fields=True):
    loan: Name
    unit: Count


class Offer(Message, frozen=True):
    name: Name
    edition: Name
    """Changes whenever the weights may have."""
    spine: Spine
    files: dict[str, int]
    """The catalog, config and tokenizer, each with its checksum."""
    absent: Count = 0
    """How many units the host's drives lack."""
    tower_of: Name = ""
    """For a vision tower, its model's edition."""

    @property
    def loan(self) -> str:
        return f"{self.edition}-{self.spine}"


class Parcel(Message, frozen=True):
    """Each extent follows in messages of one frame, of up to `CHUNK` bytes."""

    lengths: list[Count]
    checksum: int
    is_packed: bool = False
    """A packed unit is one extent."""


RemoteRequest = Look | FetchFile | FetchUnit
RemoteReply = Offer | Parcel | Refused | Unknown
