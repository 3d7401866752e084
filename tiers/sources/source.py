"""What fills a slot with a model's unit, and the plainest such source: a folder."""

import enum
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import SlotTooSmall, StoreError
from deltafin.tiers.folders.folder import InPlace, device_of
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sizes import MIB
from deltafin.tiers.system.direct_reads import DirectRead

SCRATCH = 256 * MIB
"""Outside the cache, for units on their way to being packed."""


class Tier(enum.StrEnum):
    MEMORY = "memory"
    DRIVE = "drive"
    REMOTE = "remote"


class Loaded(NamedTuple):
    starts: Starts
    tier: Tier
    warning: str | None = None
    """What went wrong on the way, though the bytes are right."""
    is_packed: bool = False


class Source(ABC):
    """Fills slots, on any thread. Only `load` and `check` touch a drive, and raise SlotHeld.

    The defaults are those of a source that stores nothing.
    """

    catalog: Catalog
    replicas: Replicas | None = None
    """What it stores on the drives."""
    devices: AbstractSet[int | None] = frozenset()
    """Of the folders that it reads in place."""

    @cached_property
    def packing(self) -> Packing:
        return self.replicas.packing if self.replicas else Packing(self.catalog)

    def packed(self) -> Mask:
        """The units that are expected to come packed."""
        return np.zeros(len(self.catalog), bool)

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

    def balance(self, experts: Sequence[int]) -> None:
        """They are about to be read, and their layer waits for the last of them."""
        if self.replicas:
            self.replicas.balance(experts)

    def would_keep(self, unit: int) -> bool:
        """Whether a drive would take the unit if it were fetched."""
        return False

    def direct(self, unit: int, slot_size: int, packed: bool = False) -> DirectRead | None:
        """How to read the unit without `load`, if that is one read of a local copy of that kind."""
        return None

    @abstractmethod
    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        """Raises StoreError if no copy is good. A download yields to all but a guess."""

    def load_packed(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        """As `load`, for a slot that may be too small for a plain unit. Raises SlotTooSmall."""
        notes: list[str] = []
        if self.replicas and (starts := self.replicas.read(unit, slot, notes, stays_packed=True)):
            return Loaded(starts, Tier.DRIVE, " ".join(notes) or None, is_packed=True)
        with self._scratches[0 if self.is_local(unit) else 1 + is_guess]:
            scratch = self.packing.scratch(unit)
            loaded = self.load(unit, scratch, hub, is_guess)
            warning = loaded.warning or ""
            warning = " ".join([*(note for note in notes if note not in warning), warning]).strip()
            return self._fitted(unit, scratch, loaded._replace(warning=warning or None), slot)

    def _fitted(self, unit: int, data: memoryview, loaded: Loaded, slot: memoryview) -> Loaded:
        """Moves a plain unit into the slot, packed if it shrinks."""
        if can_pack() and self.packing.pack(unit, data, loaded.starts, slot):
            return loaded._replace(starts=[0], is_packed=True)
        if len(slot) < len(data):
            raise SlotTooSmall(f"Unit {self.catalog.key(unit)} does not pack.")
        slot[: len(data)] = data
        return loaded

    @cached_property
    def _scratches(self) -> list[threading.Semaphore]:
        """For local reads, needed downloads and guessed ones: none may wait behind the next."""
        count = max(2, SCRATCH // int(self.packing.plain_rooms.max()))
        return [threading.Semaphore(count) for _ in range(3)]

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
    """Its replicas are the packed spine, if one was built. They are never needed."""

    replicas: Replicas

    def __init__(
        self, manifest: Manifest, catalog: Catalog, model_folder: Path, drives: DriveSet
    ) -> None:
        self.catalog, checksums = catalog, Checksums(model_folder / CHECKSUMS)
        self.replicas = Replicas(drives, manifest.id, catalog, checksums)
        self._reader = InPlace(Path(manifest.name), manifest.stamps, catalog, checksums)
        self.devices = {device_of(Path(manifest.name))}

    def packed(self) -> Mask:
        return self.replicas.packed() & self.replicas.mask()

    def is_local(self, unit: int) -> bool:
        return True

    def direct(self, unit: int, slot_size: int, packed: bool = False) -> DirectRead | None:
        return self.replicas.direct(unit, True) if packed else self._reader.direct(unit, slot_size)

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        return Loaded(self._reader.read(unit, slot), Tier.DRIVE)

    def check(self, unit: int, slot: memoryview) -> list[str]:
        notes = super().check(unit, slot)
        try:
            self._reader.read(unit, slot)
        except StoreError as error:
            notes.append(str(error))
        return notes
