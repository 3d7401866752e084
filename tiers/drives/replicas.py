"""One catalog's units on all drives: reads the copy that finishes first, and heals bad ones."""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.throughput import schedule
from deltafin.tiers.drives.unit_files import BadCopyError, UnitFiles
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.system import hung_calls
from deltafin.tiers.system.direct_reads import ANY_TIME, DirectRead
from deltafin.tiers.system.files import sync_folder

log = logging.getLogger(__name__)

_choosing = threading.Lock()  # Or readers that start together would all choose the same drive.


class Replicas:
    """Any thread may use it. `notes` collect what went wrong on the way, as sentences."""

    def __init__(
        self, drives: DriveSet, model: str, catalog: Catalog, checksums: Checksums
    ) -> None:
        self.drives = drives
        self.catalog = catalog
        self.checksums = checksums
        self.unit_files = UnitFiles(model, catalog)
        self._held: dict[Drive, Mask] = {}
        with drives.lock:
            drives.tenants.add(self)
            for drive in [drive for drive in drives.all if drive.is_up]:
                try:
                    self.scan(drive)
                except (OSError, SlotHeld) as error:
                    drive.fault = "denied" if isinstance(error, PermissionError) else "failing"

    def scan(self, drive: Drive) -> None:
        units = self.unit_files.units(drive.root, sweep=self.drives.is_writer)
        held = np.zeros(len(self.catalog), bool)
        held[list(units if drive.is_home else drive.guard.each(units))] = True
        self._held[drive] = held

    def forget(self) -> None:
        self._held.clear()

    def held(self, drive: Drive) -> Mask:
        """What the drive had when it was last seen."""
        if drive not in self._held:
            self._held.setdefault(drive, np.zeros(len(self.catalog), bool))
        return self._held[drive]

    def holders(self, unit: int) -> list[Drive]:
        return [drive for drive in self.drives.all if drive.is_up and self.held(drive)[unit]]

    def has(self, unit: int) -> bool:
        return bool(self.holders(unit))

    def mask(self) -> Mask:
        """The units that can be read now."""
        mask = np.zeros(len(self.catalog), bool)
        for drive in self.drives.all:
            mask |= self.held(drive) & drive.is_up
        return mask

    @property
    def readers(self) -> int:
        return READERS * len(self.drives.all)

    def direct(self, unit: int) -> DirectRead | None:
        """None where `read` has more to do: a drive to speak of, or a read to split."""
        holders = [drive for drive in self.drives.all if self.held(drive)[unit]]
        if not (holders and all(drive.is_up for drive in holders)):
            return None
        form, drive = self.unit_files.form(unit), holders[0]
        size = form.file_size
        if len(holders) > 1:
            plan = schedule(size, [(d.throughput.speed, d.throughput.queued) for d in holders])
            if len(plan) > 1:
                return None
            drive = holders[plan[0][0]]
        drive.throughput.begin(size)

        def accept(slot: memoryview, checksum: int | None) -> bool:
            drive.throughput.end(size, is_delivered=checksum is not None)
            if checksum is None or not self.unit_files.has_trailer(form, slot, checksum):
                return False
            return self.checksums.agrees(unit, checksum)

        file = os.fsencode(f"{drive.root}/{form.path}"), size, ANY_TIME
        guard = None if drive.is_home else drive.guard
        return DirectRead([(file, 0, size, 0, 0)], list(form.starts), form.lengths, accept, guard)

    def read(self, unit: int, slot: memoryview, notes: list[str]) -> Starts | None:
        """None if no drive has a good copy. Raises SlotHeld."""
        notes += [str(drive.problem) for drive in self.drives.away if self.held(drive)[unit]]
        size, before = self.unit_files.file_size(unit), self.holders(unit)
        left = list(before)
        while left:
            with _choosing:
                plan = schedule(size, [(d.throughput.speed, d.throughput.queued) for d in left])
                parts = [(left[copy], offset, length) for copy, offset, length in plan]
                for drive, _, length in parts:
                    drive.throughput.begin(length)
            try:
                starts = self._read_parts(unit, slot, parts)
            except (BadCopyError, OSError) as error:
                tried = [drive for drive, _, _ in parts]
                if len(tried) == 1:
                    self._note_fault(tried[0], unit, error, notes, set_aside=True)
                    left.remove(tried[0])
                    continue
                # A checksum does not say which part was wrong.
                left = [drive for drive in left if self.is_good(drive, unit, slot, notes, True)]
                if not left or not self.is_good(left[-1], unit, slot, notes, True):
                    return None
                starts = payload.laid_out(self.catalog.extents_of(unit))[0]
            if lost := [drive for drive in before if drive.is_up and not self.held(drive)[unit]]:
                with contextlib.suppress(OSError):
                    self.write(unit, slot, starts, lost)
            return starts
        return None

    def is_good(
        self, drive: Drive, unit: int, slot: memoryview, notes: list[str], set_aside: bool
    ) -> bool:
        """Reads that one copy into the slot."""
        size = self.unit_files.file_size(unit)
        drive.throughput.begin(size)
        try:
            self._read_parts(unit, slot, [(drive, 0, size)])
        except (BadCopyError, OSError) as error:
            self._note_fault(drive, unit, error, notes, set_aside)
            return False
        return True

    def choose(self, unit: int) -> Drive | None:
        """For a new unit: the spine goes to the fastest drive, and experts to each by its speed."""
        size = self.unit_files.file_size(unit)
        drives = [drive for drive in self.drives.all if drive.takes(size)]
        if self.catalog.kinds[unit] is not Kind.EXPERT:
            # No answer can do without it, so it is kept even below the free-space floor.
            drives = drives or [drive for drive in self.drives.all if drive.takes(size, True)]
            return max(drives, key=lambda drive: drive.speed, default=None)
        return min(
            drives, key=lambda d: (np.count_nonzero(self.held(d)) + 1) / d.speed, default=None
        )

    def write(
        self,
        unit: int,
        data: memoryview,
        starts: Starts,
        drives: Sequence[Drive] = (),
        checksum: int | None = None,
    ) -> None:
        """To those drives, else to any that takes it. Raises OSError if none did."""
        if checksum is None:
            checksum = payload.checksum(data, starts, self.catalog.extents_of(unit))
        self.checksums.record(unit, checksum)
        errors = [self._write(drive, unit, data, starts, checksum) for drive in drives]
        for _ in self.drives.all:
            if None in errors or not (drive := self.choose(unit)):
                break
            errors.append(self._write(drive, unit, data, starts, checksum))
        if None not in errors:
            drives = self.drives.all
            why = next((d.state for d in drives if d.state not in ("ok", "draining")), "full")
            raise next(filter(None, errors), OSError(errno.ENOSPC, f"it is {why}"))

    def copy_to(self, drive: Drive, unit: int, data: memoryview, starts: Starts) -> None:
        """Adds a copy of what `read` gave. Raises OSError."""
        checksum = payload.checksum(data, starts, self.catalog.extents_of(unit))
        if error := self._write(drive, unit, data, starts, checksum):
            raise error

    def settle(self, drive: Drive, unit: int) -> None:
        """Makes a copy's name outlast a power cut, before another copy is deleted."""
        folder = self.unit_files.path(drive.root, unit).parent
        for path in (folder, folder.parent, drive.root):
            drive.run(partial(sync_folder, path))

    def delete(self, drive: Drive, unit: int) -> None:
        """Raises OSError."""
        self.held(drive)[unit] = False
        try:
            drive.change(partial(self.unit_files.path(drive.root, unit).unlink, missing_ok=True))
        except OSError:
            self.held(drive)[unit] = True
            raise

    def _write(
        self, drive: Drive, unit: int, data: memoryview, starts: Starts, checksum: int
    ) -> OSError | None:
        # The checksum is made first: a write that hangs may wake to find other bytes in `data`.
        try:
            drive.change(partial(self.unit_files.write, drive.root, unit, data, starts, checksum))
        except OSError as error:
            log.warning("Cannot write to %s (%s).", drive.name, error.strerror)
            return OSError(error.errno, error.strerror, drive.name)
        self.held(drive)[unit] = True
        return None

    def _read_parts(
        self, unit: int, slot: memoryview, parts: list[tuple[Drive, int, int]]
    ) -> Starts:
        def read(drive: Drive, offset: int, length: int) -> None:
            with drive.throughput.reading(length, has_begun=True):
                self.unit_files.read(drive.root, unit, slot, offset, length)

        # The home's part runs on this thread, and the others beside it.
        calls = {p[0]: hung_calls.start(partial(read, *p)) for p in parts if not p[0].is_home}
        steps = [partial(read, *part) for part in parts if part[0].is_home]
        steps += [partial(d.guard.result, call, list(calls.values())) for d, call in calls.items()]
        errors = []
        for step in steps:
            try:
                step()
            except (BadCopyError, OSError) as error:
                errors.append(error)
        if errors:
            raise errors[0]
        starts, checksum = self.unit_files.checked(unit, slot)
        if not self.checksums.agrees(unit, checksum):
            raise BadCopyError("it differs from what was last fetched")
        return starts

    def _note_fault(
        self, drive: Drive, unit: int, error: Exception, notes: list[str], set_aside: bool
    ) -> None:
        path = self.unit_files.path(drive.root, unit)
        if fault := drive.look():
            drive.fault = fault
            note = str(drive.problem)
        elif not self.held(drive)[unit]:
            return  # It was moved or evicted meanwhile.
        elif isinstance(error, FileNotFoundError):
            self.held(drive)[unit] = not set_aside
            note = f"{path} is missing."
        elif isinstance(error, OSError):
            # The file stays known: the fault may pass, and then needs no network.
            note = f"{path} could not be read ({error.strerror})."
        elif set_aside:
            self.held(drive)[unit] = False
            with contextlib.suppress(OSError):
                drive.change(partial(self.unit_files.set_aside, drive.root, unit))
            note = f"{path} was damaged ({error}) and is set aside."
        else:
            note = f"{path} is damaged ({error})."
        log.warning(note)
        notes.append(note)
