"""Weights of a repo that the user already has, read in place beside what is downloaded."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from deltafin.tiers import payload
from deltafin.tiers.catalog import Catalog
from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.guard import Guard
from deltafin.tiers.install import Imported
from deltafin.tiers.ledger import Ledger
from deltafin.tiers.payload import Mask, Starts
from deltafin.tiers.spans import Span, read_spans
from deltafin.tiers.upstream import Upstream

log = logging.getLogger(__name__)

RETRY_S = 5.0


class Files(Protocol):
    """How a folder holds a catalog's units. Both methods raise OSError."""

    def units(self) -> Iterator[int]: ...

    def read(self, unit: int, slot: memoryview) -> Starts: ...


class Shards:
    """Some or all of the checkpoint's own files."""

    def __init__(self, folder: Path, sizes: dict[str, int], catalog: Catalog) -> None:
        self._paths = [folder / file for file in catalog.files]
        self._sizes = [sizes.get(file) for file in catalog.files]
        self._catalog = catalog

    def units(self) -> Iterator[int]:
        pairs = zip(self._paths, self._sizes, strict=True)
        absent = np.array([not path.is_file() or path.stat().st_size != n for path, n in pairs])
        lacking = self._catalog.per_unit(absent[self._catalog.extents["file"]].astype(np.int64))
        yield from np.flatnonzero(lacking == 0).tolist()

    def read(self, unit: int, slot: memoryview) -> Starts:
        extents = self._catalog.extents_of(unit)
        return read_spans([[Span(self._paths[f], *place)] for f, *place in extents], slot)


class Import:
    def __init__(
        self,
        folder: Path,
        files: Files,
        catalog: Catalog,
        ledger: Ledger,
        patience_s: float | None = None,
    ) -> None:
        self.folder = folder
        self.files = files
        self.guard = Guard(f"The imported folder {folder}", patience_s)
        self._catalog = catalog
        self._ledger = ledger
        self._held: Mask = np.zeros(len(catalog), bool)
        self._absent_at: float | None = None
        self.scan()

    @classmethod
    def of(
        cls, record: Imported, catalog: Catalog, ledger: Ledger, patience_s: float | None = None
    ) -> "Import":
        folder = Path(record.path)
        is_shards = record.kind == "shards"
        files = Shards(folder, record.sizes, catalog) if is_shards else Upstream(folder, catalog)
        return cls(folder, files, catalog, ledger, patience_s)

    def scan(self) -> None:
        held = np.zeros_like(self._held)
        try:
            held[list(self.guard.each(self.files.units()))] = True
            is_there = bool(held.any()) or self.guard.call(self._is_there)
        except (OSError, SlotHeld):
            is_there = False
        self._held, self._absent_at = held, None if is_there else time.monotonic()

    @property
    def problem(self) -> str | None:
        if self.guard.is_hung:
            return f"The imported folder {self.folder} does not answer: check its drive."
        if self._absent_at is not None:
            return (
                f"The imported folder {self.folder} is absent: plug its drive in, or import it "
                "from where it is now."
            )
        return None

    def mask(self) -> Mask:
        return self._held & self._is_worth_trying

    def has(self, unit: int) -> bool:
        return bool(self._held[unit]) and self._is_worth_trying

    def read(
        self, unit: int, slot: memoryview, notes: list[str], set_aside: bool = True
    ) -> Starts | None:
        """None if it has no good copy. Raises SlotHeld."""
        if not self.has(unit):
            notes += [self.problem] if self.problem and self._held[unit] else []
            return None
        extents = self._catalog.extents_of(unit)
        where = f"Unit {self._catalog.key(unit)} in {self.folder}"
        try:
            # Twice, since a drive can return wrong bytes once and the right ones after.
            for _ in range(2):
                starts = self.guard.call(lambda: self.files.read(unit, slot))
                self._absent_at = None
                if self._ledger.agrees(unit, payload.checksum(slot, starts, extents)):
                    return starts
            note = f"{where} is damaged: it differs from when it was first read, or from the hub."
            self._held[unit] = not set_aside
        except OSError as error:
            if not self.guard.call(self._is_there):
                self._absent_at = time.monotonic()
            elif set_aside:
                self._held[unit] = False
            note = self.problem or f"{where} cannot be read ({error.filename}: {error.strerror})."
        log.warning(note)
        notes.append(note)
        return None

    @property
    def _is_worth_trying(self) -> bool:
        is_resting = self._absent_at is not None and time.monotonic() < self._absent_at + RETRY_S
        return not is_resting and not self.guard.is_hung

    def _is_there(self) -> bool:
        """An unplugged drive's mount point may be left as an empty folder."""
        try:
            return any(not path.name.startswith(".") for path in self.folder.iterdir())
        except OSError:
            return False
