"""The record that says which model a folder of the home describes. It needs no NumPy."""

from pathlib import Path

import msgspec
import xxhash

from deltafin.tiers.errors import StoreError
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.system.files import NewerFormatError
from deltafin.tiers.system.records import read_record

VERSION = 1
MANIFEST = "model.json"
ID_LENGTH = 16
ID = "[0-9a-f]" * ID_LENGTH
"""Matches a model's id in a glob."""


class Manifest(msgspec.Struct, frozen=True):
    version: int
    name: str
    """The repo, or the folder's absolute path."""
    family: str
    revision: str | None = None
    """A repo's commit."""
    stamps: dict[str, tuple[int, int] | None] = {}
    """A folder's fingerprint: every file that was looked for, None where it is absent."""
    files: dict[str, str] = {}
    """The checksums of the catalog, the config and the tokenizer's files."""
    is_verified: bool = False
    """Whether those were made from the repo or the folder itself."""
    is_tagged: bool = False
    """Another folder had this one's short name when it was installed."""
    tower_of: str = ""
    """In a vision tower's manifest, its model's id."""

    @property
    def title(self) -> str:
        """For messages."""
        return "the vision tower of " * bool(self.tower_of) + short_name(self.name)

    @property
    def id(self) -> str:
        identity = msgspec.json.encode([self.name, self.revision, self.stamps], order="sorted")
        id = xxhash.xxh3_64_hexdigest(identity)
        if not self.tower_of:
            return id
        # A folder's tower has stamps of its own, and can change while its model does not.
        return tower_id(id) if id == self.tower_of else f"{tower_id(self.tower_of)}-{id}"


def tower_id(model: str) -> str:
    """Of a repo's tower. Any other tower's id begins with it."""
    return f"{model}-tower"


def model_id(id: str) -> str:
    """Of the model itself, from that of its tower, one of its forms or a host's share."""
    return id[:ID_LENGTH]


def read_manifests(root: Path, ids: str = ID) -> list[Manifest]:
    found = []
    for path in sorted(root.glob(f"{ids}/{MANIFEST}")):
        try:
            manifest = read_record(path, Manifest, VERSION)
        except NewerFormatError:
            raise
        except (StoreError, OSError):
            continue  # The daemon restores it from a copy.
        if manifest.id == path.parent.name:
            found.append(manifest)
    return found


def sources_in(root: Path) -> dict[str, bool]:
    """As `short_names` takes them."""
    return {manifest.name: manifest.is_tagged for manifest in read_manifests(root)}
