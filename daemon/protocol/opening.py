"""The messages that open a model."""

from deltafin.daemon.protocol.base import Message
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import Hub


class Open(Message, frozen=True):
    model: str
    """A repo, a folder's absolute path, or `tcp://host:port/name`."""
    endpoint: str
    token: str | None = None
    path: str | None = None
    """Where the endpoint has the files, if not where the hub has them."""
    spine: str = "original"
    """Or a form's name, or `auto` for the first form that is built."""
    host_share: HostShare = WHOLE
    """The units that the client will use. Only they are planned for, guessed, or told absent."""
    pack: bool | None = None
    """Whether units are lent and stored packed. None lends them plain, and changes no storing."""
    is_tower: bool = False
    """Opens the model's vision tower, which has a catalog of its own, in place of the model."""

    @property
    def hub(self) -> Hub:
        return Hub(self.endpoint, self.token, self.path)

    def bare(self) -> "Open":
        """For the same model from the same hub, with no other option."""
        return Open(self.model, self.endpoint, self.token, self.path)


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
    """Of the largest slot."""
    absent_spine: list[int]
    absent_experts: int
    rate: float | None = None
    """Bytes a second of the latest downloads."""
    notes: list[str] = []
    """Warnings for the user."""
    spine: str = "original"
    """With a form's name, the catalog is what that form derives from the folder's."""
    name: str | None = None
    """Of a model on another host, in full: that host has chosen, if the request named none."""
    packing_gain: int = 0
    """The bytes by which `setup --pack` would shrink what is read."""
    tower_edition: str = ""
    """Of a vision tower. It changes whenever a byte of it may have."""
