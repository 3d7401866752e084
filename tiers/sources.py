"""Where one model's units come from: the nearest good copy, then the remote."""

import enum
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from deltafin.tiers.catalog import Catalog
from deltafin.tiers.drive import BadCopyError, Shelf
from deltafin.tiers.errors import StoreError
from deltafin.tiers.folder import InPlace
from deltafin.tiers.ledger import Ledger
from deltafin.tiers.models import LEDGER, Manifest
from deltafin.tiers.payload import Starts
from deltafin.tiers.remote import Repo

log = logging.getLogger(__name__)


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

    def is_local(self, unit: int) -> bool: ...

    def load(self, unit: int, slot: memoryview) -> Loaded: ...


class FolderSource:
    def __init__(self, manifest: Manifest, catalog: Catalog, model_folder: Path) -> None:
        ledger = Ledger(model_folder / LEDGER)
        self._reader = InPlace(Path(manifest.name), manifest.stamps, catalog, ledger)

    def is_local(self, unit: int) -> bool:
        return True

    def load(self, unit: int, slot: memoryview) -> Loaded:
        return Loaded(self._reader.read(unit, slot), Tier.DRIVE)


class RepoSource:
    """Whatever is fetched is on the drive before anyone is told of it."""

    def __init__(self, catalog: Catalog, shelf: Shelf, repo: Callable[[], Repo]) -> None:
        self._catalog = catalog
        self._shelf = shelf
        self._repo = repo
        shelf.sweep()
        self._local = shelf.units()

    def is_local(self, unit: int) -> bool:
        return unit in self._local

    def load(self, unit: int, slot: memoryview) -> Loaded:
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
        try:
            starts = self._repo().read_unit(self._catalog, unit, slot)
        except StoreError as error:
            why = warning or f"Unit {self._catalog.key(unit)} is not on the drive."
            raise StoreError(f"{why.removesuffix('.')}, and {error}") from error
        try:
            self._shelf.write(unit, slot, starts)
            self._local.add(unit)
        except OSError as error:
            warning = (
                f"Downloads cannot be kept on the drive ({error.strerror}), "
                "so they will be fetched again: free some space."
            )
            log.warning(warning)
        return Loaded(starts, Tier.REMOTE, warning)
