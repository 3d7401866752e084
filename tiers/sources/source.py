"""What fills a slot with a model's unit, and the plainest such source: a folder."""

import enum
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import StoreError
from deltafin.tiers.folders.folder import InPlace
from deltafin.tiers.installed.registry import Manifest
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.system.direct_reads import DirectRead


class Tier(enum.StrEnum):
    MEMORY = "memory"
    DRIVE = "drive"
    REMOTE = "remote"


class Loaded(NamedTuple):
    starts: Starts
    tier: Tier
    warning: str | None = None
    """What went wrong on the way, though the bytes are right."""


class Source(ABC):
    """Fills slots, on any thread. Only `load` and `check` touch a drive, and raise SlotHeld.

    The defaults are those of a source that stores nothing.
    """

    catalog: Catalog
    replicas: Replicas | None = None
    """What it stores on the drives."""

    @property
    def readers(self) -> int:
        """How many local reads are worth running at once."""
        return self.replicas.readers if self.replicas else READERS

    @property
    def problems(self) -> list[str]:
        """Why some units cannot be read now, as sentences for the user."""
        return []

    @abstractmethod
    def is_local(self, unit: int) -> bool: ...

    def local(self) -> Mask:
        return np.fromiter(map(self.is_local, range(len(self.catalog))), bool)

    def to_download(self) -> Mask:
        """The units that would have to come from the hub."""
        return ~self.local()

    def would_keep(self, unit: int) -> bool:
        """Whether a drive would take the unit if it were fetched."""
        return False

    def direct(self, unit: int, slot_size: int) -> DirectRead | None:
        """How to read the unit without `load`, if that is one plain read of a local copy."""
        return None

    @abstractmethod
    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        """Raises StoreError if no copy is good. A download yields to all but a guess."""

    def check(self, unit: int, slot: memoryview) -> list[str]:
        """Reads each local copy and says what is bad, without changing or fetching anything."""
        notes: list[str] = []
        if replicas := self.replicas:
            for drive in replicas.holders(unit):
                replicas.is_good(drive, unit, slot, notes, set_aside=False)
        return notes

    def forget(self) -> None:
        """What was stored of the model has been deleted."""
        if self.replicas:
            self.replicas.forget()
            self.replicas.checksums.forget()


class FolderSource(Source):
    def __init__(self, manifest: Manifest, catalog: Catalog, model_folder: Path) -> None:
        self.catalog = catalog
        self._checksums = Checksums(model_folder / CHECKSUMS)
        self._reader = InPlace(Path(manifest.name), manifest.stamps, catalog, self._checksums)

    def is_local(self, unit: int) -> bool:
        return True

    def direct(self, unit: int, slot_size: int) -> DirectRead | None:
        return self._reader.direct(unit, slot_size)

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        return Loaded(self._reader.read(unit, slot), Tier.DRIVE)

    def check(self, unit: int, slot: memoryview) -> list[str]:
        try:
            self._reader.read(unit, slot)
        except StoreError as error:
            return [str(error)]
        return []

    def forget(self) -> None:
        self._checksums.forget()
