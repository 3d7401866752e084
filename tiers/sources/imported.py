"""Weights of a repo that the user already has, read in place beside what is downloaded."""

import errno
import logging
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.folders.aligned_reads import direct_read, ranges_of, read_ranges
from deltafin.tiers.folders.folder import Folder, device_of, stamp_of
from deltafin.tiers.folders.upstream import Upstream, listing
from deltafin.tiers.installed.install import ImportRecord
from deltafin.tiers.system.direct_reads import DirectRead, known_file
from deltafin.tiers.system.hung_calls import HungCallGuard

log = logging.getLogger(__name__)

RETRY_S = 5.0


class Files(Protocol):
    """How a folder holds a catalog's units. Both methods raise OSError."""

    def units(self) -> Iterator[int]: ...

    def read(self, unit: int, slot: memoryview) -> Starts: ...


class Shards:
    """Some or all of the checkpoint's own files, for as long as they are as they were imported."""

    def __init__(self, record: ImportRecord, catalog: Catalog) -> None:
        self.changed: set[str] = set()
        self._folder = Folder(Path(record.path))
        self._stamps = {name: (size, time) for name, size, time in record.shards}
        self._catalog = catalog
        self.known = [
            known_file(self._folder.path / name, *self._stamps.get(name, (0, 0)))
            for name in catalog.files
        ]

    def units(self) -> Iterator[int]:
        catalog = self._catalog
        self.changed = {n for n, stamp in self._stamps.items() if self._folder.stamp(n) != stamp}
        absent = [name in self.changed or name not in self._stamps for name in catalog.files]
        yield from np.flatnonzero(~catalog.in_files(absent)).tolist()

    def read(self, unit: int, slot: memoryview) -> Starts:
        return read_ranges(ranges_of(self._folder.path, self._catalog, unit), slot, self._check)

    def _check(self, path: Path, status: os.stat_result) -> None:
        name = path.relative_to(self._folder.path).as_posix()
        if stamp_of(status) != self._stamps.get(name):
            self.changed.add(name)
            raise OSError(errno.ESTALE, "it has changed since the import")


class DerivedFiles(NamedTuple):
    """The files that a derived catalog names. One counts if it ends where its last extent does."""

    folder: Path
    catalog: Catalog

    def units(self) -> Iterator[int]:
        files, extents, sizes = self.catalog.files, self.catalog.extents, dict(listing(self.folder))
        ends = np.zeros(len(files), np.int64)
        np.maximum.at(ends, extents["file"], extents["offset"] + extents["length"])
        absent = ends != [sizes.get(name, -1) for name in files]
        yield from np.flatnonzero(~self.catalog.in_files(absent)).tolist()

    def read(self, unit: int, slot: memoryview) -> Starts:
        return read_ranges(ranges_of(self.folder, self.catalog, unit), slot)


class ImportedFolder:
    def __init__(
        self,
        folder: Path,
        files: Files,
        catalog: Catalog,
        checksums: Checksums,
        patience_s: float | None = None,
    ) -> None:
        self.folder = folder
        self.files = files
        self.record: ImportRecord | None = None
        self.guard = HungCallGuard(f"The imported folder {folder}", patience_s)
        self.device: int | None = None
        self._catalog = catalog
        self._checksums = checksums
        self._held: Mask = np.zeros(len(catalog), bool)
        self._absent_at: float | None = None
        self.scan()

    @classmethod
    def of(
        cls,
        record: ImportRecord,
        catalog: Catalog,
        checksums: Checksums,
        patience_s: float | None = None,
    ) -> "ImportedFolder":
        folder = Path(record.path)
        files: Files = Upstream(folder, catalog, record.newest)
        if record.kind == "shards":
            files = Shards(record, catalog)
        found = cls(folder, files, catalog, checksums, patience_s)
        found.record = record
        return found

    def scan(self) -> None:
        """While it is absent, what it held stays known."""
        held = np.zeros_like(self._held)
        try:
            held[list(self.guard.each(self.files.units()))] = True
            if bool(held.any()) or self.guard.call(self._is_there):
                self.device = self.guard.call(lambda: device_of(self.folder))
                self._held, self._absent_at = held, None
                return
        except (OSError, DeltafinError):
            pass
        self._absent_at = time.monotonic()

    @property
    def problem(self) -> str | None:
        forget = f"`deltafin import --forget {shlex.quote(str(self.folder))}`"
        if self.guard.is_hung:
            return f"The imported folder {self.folder} does not answer: check its drive."
        if self._absent_at is not None:
            return (
                f"The imported folder {self.folder} is absent: plug its drive in, import it from "
                f"where it is now, or give it up with {forget}."
            )
        if isinstance(self.files, Shards) and (changed := sorted(self.files.changed)):
            return (
                f"{changed[0]} in {self.folder} is gone or has changed since its import, and is "
                f"not used: import the folder again, or give it up with {forget}."
            )
        return None

    def mask(self) -> Mask:
        return self._held & self._is_worth_trying

    def has(self, unit: int) -> bool:
        return bool(self._held[unit]) and self._is_worth_trying

    def direct(self, unit: int, slot_size: int) -> DirectRead | None:
        files, is_sound = self.files, self._absent_at is None and self.has(unit)
        if not (is_sound and isinstance(files, Shards)):
            return None
        return direct_read(files.known, self._catalog, self._checksums, unit, slot_size, self.guard)

    def read(
        self, unit: int, slot: memoryview, notes: list[str], set_aside: bool = True
    ) -> Starts | None:
        """None if it has no good copy. Raises SlotHeld."""
        if self._absent_at is not None and self._is_worth_trying:
            self._absent_at = time.monotonic()  # One reader looks, and the others go on.
            self.scan()
        if not self.has(unit):
            notes += filter(None, [self.problem])
            return None
        extents = self._catalog.extents_of(unit)
        where = f"Unit {self._catalog.key(unit)} in {self.folder}"
        try:
            # Twice, since a drive can return wrong bytes once and the right ones after.
            for _ in range(2):
                starts = self.guard.call(lambda: self.files.read(unit, slot))
                if self._checksums.agrees(unit, payload.checksum(slot, starts, extents)):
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
