"""Where one model's units come from: the nearest good copy, then the remote."""

import enum
import errno
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from deltafin.tiers.catalog import Catalog, Kind
from deltafin.tiers.drive import BadCopyError, Shelf
from deltafin.tiers.errors import StoreError
from deltafin.tiers.folder import InPlace
from deltafin.tiers.ledger import Ledger
from deltafin.tiers.models import LEDGER, Manifest
from deltafin.tiers.names import Hub
from deltafin.tiers.payload import Starts
from deltafin.tiers.remote import Repo

log = logging.getLogger(__name__)

DEMAND_LINGERS_S = 1.0


class Tier(enum.StrEnum):
    MEMORY = "memory"
    DRIVE = "drive"
    REMOTE = "remote"


class Loaded(NamedTuple):
    starts: Starts
    tier: Tier
    warning: str | None = None
    """What went wrong on the way, though the bytes are right."""


class Source(Protocol):
    """Fills slots, on any thread. `load` raises StoreError if no copy is good."""

    @property
    def readers(self) -> int:
        """How many local reads are worth running at once."""

    def is_local(self, unit: int) -> bool: ...

    def would_keep(self, unit: int) -> bool:
        """Whether a drive would take the unit if it were fetched."""

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded: ...

    def check(self, unit: int, slot: memoryview) -> None:
        """Reads the local copy and raises if it is bad, without changing or fetching anything."""

    def forget(self) -> None:
        """What was stored of the model has been deleted."""


class FolderSource:
    readers = 4

    def __init__(self, manifest: Manifest, catalog: Catalog, model_folder: Path) -> None:
        # Opened at the first read: a model that is only looked at has no folder for a ledger.
        self._reader = functools.cache(
            lambda: InPlace(
                Path(manifest.name), manifest.stamps, catalog, Ledger(model_folder / LEDGER)
            )
        )

    def is_local(self, unit: int) -> bool:
        return True

    def would_keep(self, unit: int) -> bool:
        return False

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        return Loaded(self._reader().read(unit, slot), Tier.DRIVE)

    def check(self, unit: int, slot: memoryview) -> None:
        self._reader().read(unit, slot)

    def forget(self) -> None:
        self._reader.cache_clear()


class RepoSource:
    """Whatever is fetched is on the drive before anyone is told of it."""

    readers = 4

    def __init__(self, catalog: Catalog, shelf: Shelf, repo: Callable[[Hub], Repo]) -> None:
        self.catalog = catalog
        self._shelf = shelf
        self.repo = repo
        self._fetching: set[object] = set()
        self._quiet_from = 0.0
        shelf.sweep()
        self._local = shelf.units()

    def is_local(self, unit: int) -> bool:
        return unit in self._local

    def is_in_demand(self) -> bool:
        """Whether a client waits for the remote, or did so just now and will again."""
        return bool(self._fetching) or time.monotonic() < self._quiet_from

    def keep(self, unit: int, buffer: memoryview, starts: Starts) -> None:
        """Raises OSError if it cannot. The spine is kept even below the free-space floor."""
        is_new_expert = self.catalog.kinds[unit] is Kind.EXPERT and unit not in self._local
        if is_new_expert and not self._shelf.has_room(unit):
            raise OSError(errno.ENOSPC, "it is nearly full")
        self._shelf.write(unit, buffer, starts)
        self._local.add(unit)

    def check(self, unit: int, slot: memoryview) -> None:
        try:
            self._shelf.read(unit, slot)
        except (BadCopyError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise StoreError(f"{self._shelf.path(unit)} is damaged ({why}).") from error

    def forget(self) -> None:
        self._local.clear()

    def would_keep(self, unit: int) -> bool:
        return self._shelf.has_room(unit)

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        warning = None
        if unit in self._local:
            try:
                return Loaded(self._shelf.read(unit, slot), Tier.DRIVE)
            except BadCopyError as error:
                self._shelf.set_aside(unit)
                self._local.discard(unit)
                warning = f"{self._shelf.path(unit)} was damaged ({error}) and is set aside."
            except OSError as error:
                # The file stays known: the fault may pass, and then needs no network.
                warning = f"{self._shelf.path(unit)} could not be read ({error.strerror})."
            log.warning(warning)
        self._fetching.add(fetch := object())
        try:
            starts = self.repo(hub).read_unit(self.catalog, unit, slot)
        except StoreError as error:
            why = warning or f"Unit {self.catalog.key(unit)} is not on the drive."
            raise StoreError(f"{why.removesuffix('.')}, and {error}") from error
        finally:
            self._quiet_from = time.monotonic() + DEMAND_LINGERS_S
            self._fetching.discard(fetch)
        try:
            self.keep(unit, slot, starts)
        except OSError as error:
            warning = (
                f"Downloads cannot be kept on the drive ({error.strerror}), "
                "so they will be fetched again: free some space."
            )
            log.warning(warning)
        return Loaded(starts, Tier.REMOTE, warning)
