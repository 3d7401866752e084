"""One catalog's units on all drives: reads the copy that finishes first, and heals bad ones."""

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog, Indices, Kind
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.throughput import balance, schedule
from deltafin.tiers.drives.unit_files import BadCopyError, Contents, FileForm, UnitFiles
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.system import hung_calls
from deltafin.tiers.system.direct_reads import ANY_TIME, DirectRead
from deltafin.tiers.system.files import sync_folder, twice

log = logging.getLogger(__name__)

MOST_BALANCED = 64
"""Of more reads, the queues are long enough for each to choose by itself."""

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
        self.packing = self.unit_files.packing
        self.packs = True
        """Whether what is written from now on is packed. Either kind of file serves everyone."""
        self.before_packing: Callable[[], None] = lambda: None
        self._held: dict[Drive, Mask] = {}
        self._packed: dict[Drive, Mask] = {}
        self._planned: dict[int, Drive] = {}
        self._dropping = [threading.Lock() for _ in range(4 * READERS)]
        with drives.lock:
            drives.scanners.add(self)
            for drive in [drive for drive in drives.all if drive.is_up]:
                try:
                    self.scan(drive)
                except (OSError, SlotHeld) as error:
                    drive.fault = "denied" if isinstance(error, PermissionError) else "failing"

    def scan(self, drive: Drive) -> None:
        def listed() -> list[tuple[int, bool]]:
            units = self.unit_files.units(drive.root, sweep=self.drives.is_writer)
            return list(units if drive.is_home else drive.guard.each(units))

        held, packed = np.zeros((2, len(self.catalog)), bool)
        for unit, is_packed in twice(listed):
            held[unit], packed[unit] = True, is_packed
        self._held[drive], self._packed[drive] = held, packed

    def forget(self) -> None:
        self._held.clear()

    def held(self, drive: Drive) -> Mask:
        """What the drive had when it was last seen."""
        return self._mask_of(drive, self._held)

    def held_plain(self, drive: Drive) -> Mask:
        """Of that, what is not packed and may yet be."""
        return self.held(drive) & ~self._packed_on(drive) & (self.packing.sizes > 0)

    def packed(self) -> Mask:
        """The units that have a packed copy, or have none and would get one."""
        mask = ~self.mask() & (self.packs and can_pack())
        for drive in self.drives.all:
            mask |= self.held(drive) & self._packed_on(drive) & drive.is_up
        return mask & (self.packing.sizes > 0)

    @property
    def sizes(self) -> Indices:
        """What each unit takes on a drive, or would take."""
        return self.packing.sizes_if(self.packed())

    def sizes_on(self, drive: Drive) -> Indices:
        """Of the drive's own files, and 0 for what it lacks."""
        return self.packing.sizes_if(self._packed_on(drive)) * self.held(drive)

    def file_size(self, unit: int) -> int:
        """Of a further copy, or of the first if the unit packs as expected."""
        if holders := self.holders(unit):
            return self._alike(unit, holders)[0].file_size
        is_packed = bool(self.packs and self.packing.sizes[unit]) and can_pack()
        return self.unit_files.form(unit, is_packed).file_size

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

    def balance(self, units: Sequence[int]) -> None:
        """Chooses the copies for reads that are about to begin, and are all waited for."""
        drives = self.drives.all
        # Fewer are better split.
        if len(drives) == 1 or not 2 * len(drives) <= len(units) <= MOST_BALANCED:
            return
        found = {unit: self._alike(unit, held) for unit in units if (held := self.holders(unit))}
        found = {unit: each for unit, each in found.items() if set(each[1]) <= set(drives)}
        reads = [(form.file_size, list(map(drives.index, alike))) for form, alike in found.values()]
        chosen = balance(reads, [(d.throughput.speed, d.throughput.queued) for d in drives])
        self._planned = {unit: drives[number] for unit, number in zip(found, chosen, strict=True)}

    def direct(self, unit: int, packed: bool = False) -> DirectRead | None:
        """None where `read` has more to do: a drive to speak of, a read to split, or to unpack."""
        holders = [drive for drive in self.drives.all if self.held(drive)[unit]]
        if not (holders and all(drive.is_up for drive in holders)):
            return None
        form, holders = self._alike(unit, holders)
        if form.is_packed != packed:
            return None
        holders = self._as_planned(unit, holders)
        drive, size = holders[0], form.file_size
        if len(holders) > 1:
            plan = schedule(size, [(d.throughput.speed, d.throughput.queued) for d in holders])
            if len(plan) > 1:
                return None
            drive = holders[plan[0][0]]
        drive.throughput.begin(size)

        def accept(slot: memoryview, checksum: int | None) -> bool:
            drive.throughput.end(size, is_delivered=checksum is not None)
            original = None if checksum is None else self.unit_files.vouched(form, slot, checksum)
            return original is not None and self.checksums.agrees(unit, original)

        file = os.fsencode(f"{drive.root}/{form.path}"), size, ANY_TIME
        guard = None if drive.is_home else drive.guard
        moves = [(file, 0, size, 0, 0)]
        return DirectRead(moves, list(form.starts), form.lengths, accept, guard)

    def read(
        self, unit: int, slot: memoryview, notes: list[str], stays_packed: bool = False
    ) -> Starts | None:
        """None if no drive has a good copy. Raises SlotHeld.

        With `stays_packed` only packed copies count, and the slot need be no larger than they.
        """
        notes += [str(drive.problem) for drive in self.drives.away if self.held(drive)[unit]]
        before = self.holders(unit)
        left, is_in_doubt = list(before), False
        while left := [d for d in left if not stays_packed or self._packed_on(d)[unit]]:
            form, alike = self._alike(unit, left[:1] if is_in_doubt else left)
            alike = self._as_planned(unit, alike)
            with _choosing:
                speeds = [(drive.throughput.speed, drive.throughput.queued) for drive in alike]
                parts = [(alike[n], at, size) for n, at, size in schedule(form.file_size, speeds)]
                for drive, _, length in parts:
                    drive.throughput.begin(length)
            try:
                contents = self._read_parts(unit, form, slot, parts, stays_packed)
            except (BadCopyError, OSError) as error:
                (drive, _, _), *others = parts
                if others:
                    # A checksum does not say which part was wrong.
                    scratch, is_in_doubt = self.packing.scratch(unit), True
                    left = [d for d in left if self.is_good(d, unit, scratch, notes, True)]
                elif not self._has_changed(drive, unit, form):
                    self._note_fault(drive, unit, error, notes, set_aside=True)
                    left.remove(drive)
                continue
            if lost := [drive for drive in before if drive.is_up and not self.held(drive)[unit]]:
                with contextlib.suppress(OSError):
                    self._write_to(lost, unit, contents._replace(data=memoryview(bytes(slot))))
            return contents.starts
        return None

    def is_good(
        self, drive: Drive, unit: int, slot: memoryview, notes: list[str], set_aside: bool
    ) -> bool:
        """Reads that one copy into the slot, and unpacks it."""
        form, _ = self._alike(unit, [drive])
        drive.throughput.begin(form.file_size)
        try:
            self._read_parts(unit, form, slot, [(drive, 0, form.file_size)])
        except (BadCopyError, OSError) as error:
            if self._has_changed(drive, unit, form):
                return self.is_good(drive, unit, slot, notes, set_aside)
            self._note_fault(drive, unit, error, notes, set_aside)
            return False
        return True

    def choose(self, unit: int) -> Drive | None:
        """For a new unit: the spine goes to the fastest drive, and experts to each by its speed."""
        size = self.file_size(unit)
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
        plain = self._contents(unit, data, starts, checksum)
        self.checksums.record(unit, plain.checksum)
        self._write_to(drives, unit, plain)

    def copy_to(self, drive: Drive, unit: int, data: memoryview, starts: Starts) -> None:
        """Adds a copy of what `read` gave. Raises OSError."""
        plain = self._contents(unit, data, starts)
        # It keeps its size, for which room was planned.
        is_packed = any(self._packed_on(holder)[unit] for holder in self.holders(unit))
        contents = self.unit_files.packed(unit, plain) if is_packed else plain
        if error := self._write(drive, unit, contents):
            raise error

    def pack(self, unit: int, data: memoryview, starts: Starts) -> bool:
        """Replaces its plain copies, or stores the first. False if it does not shrink.

        Raises OSError.
        """
        contents = self.unit_files.packed(unit, self._contents(unit, data, starts))
        if contents.is_packed and not self.has(unit):
            self._write_to((), unit, contents)
        for drive in self.holders(unit) if contents.is_packed else ():
            if not self._packed_on(drive)[unit] and (
                error := self._write(drive, unit, contents, reads_back=True)
            ):
                raise error
        return contents.is_packed

    def settle(self, drive: Drive, unit: int) -> None:
        """Makes a copy outlast a power cut, before another copy is deleted."""
        folder = self.unit_files.path(drive.root, unit).parent
        for path in (folder, folder.parent):
            drive.run(partial(sync_folder, path, os.fsync))
        drive.flush()

    def dropping(self, unit: int) -> threading.Lock:
        """Held from checking one copy until deleting another, or two might delete both."""
        return self._dropping[unit % len(self._dropping)]

    def delete(self, drive: Drive, unit: int) -> None:
        """Raises OSError."""
        self.held(drive)[unit] = False
        try:
            unlink = partial(self.unit_files.path(drive.root, unit).unlink, missing_ok=True)
            drive.change(partial(twice, unlink))
        except OSError:
            self.held(drive)[unit] = True
            raise

    def _as_planned(self, unit: int, holders: list[Drive]) -> list[Drive]:
        drive = self._planned.pop(unit, None)
        return [drive] if drive and drive in holders else holders

    def _mask_of(self, drive: Drive, masks: dict[Drive, Mask]) -> Mask:
        if drive not in masks:
            masks.setdefault(drive, np.zeros(len(self.catalog), bool))
        return masks[drive]

    def _packed_on(self, drive: Drive) -> Mask:
        return self._mask_of(drive, self._packed)

    def _alike(self, unit: int, holders: list[Drive]) -> tuple[FileForm, list[Drive]]:
        """Those between which a read can be split: the ones with a packed copy, if any has one."""
        packed = [drive for drive in holders if self._packed_on(drive)[unit]]
        return self.unit_files.form(unit, bool(packed)), packed or holders

    def _has_changed(self, drive: Drive, unit: int, form: FileForm) -> bool:
        """Whether a read failed because the file was packed, or written plain, meanwhile."""
        if not self.packing.sizes[unit]:
            return False
        other = self.unit_files.form(unit, not form.is_packed)
        with contextlib.suppress(SlotHeld):
            if drive.run(partial(self.unit_files.has_size, drive.root, other)):
                self._packed_on(drive)[unit] = other.is_packed
                return True
        return False

    def _contents(
        self, unit: int, data: memoryview, starts: Starts, checksum: int | None = None
    ) -> Contents:
        if checksum is None:
            checksum = payload.checksum(data, starts, self.catalog.extents_of(unit))
        return Contents(data, starts, checksum)

    def _write_to(self, drives: Sequence[Drive], unit: int, contents: Contents) -> None:
        if self.packs and not contents.is_packed:
            contents = self.unit_files.packed(unit, contents)
        errors = [self._write(drive, unit, contents) for drive in drives]
        for _ in self.drives.all:
            if None in errors or not (drive := self.choose(unit)):
                break
            errors.append(self._write(drive, unit, contents))
        if None not in errors:
            drives = self.drives.all
            why = next((d.state for d in drives if d.state not in ("ok", "draining")), "full")
            raise next(filter(None, errors), OSError(errno.ENOSPC, f"it is {why}"))

    def _write(
        self, drive: Drive, unit: int, contents: Contents, reads_back: bool = False
    ) -> OSError | None:
        if contents.is_packed:
            self.before_packing()
        # A write that hangs may wake to find other bytes in plain `contents`, but their checksum
        # was made first. Packed ones are in memory of their own.
        try:
            drive.change(partial(self.unit_files.write, drive.root, unit, contents, reads_back))
        except OSError as error:
            log.warning("Cannot write to %s (%s).", drive.name, error.strerror)
            return OSError(error.errno, error.strerror, drive.name)
        self._packed_on(drive)[unit], self.held(drive)[unit] = contents.is_packed, True
        return None

    def _read_parts(
        self,
        unit: int,
        form: FileForm,
        slot: memoryview,
        parts: list[tuple[Drive, int, int]],
        stays_packed: bool = False,
    ) -> Contents:
        def read(drive: Drive, offset: int, length: int) -> None:
            with drive.throughput.reading(length, has_begun=True):
                self.unit_files.read(drive.root, form, slot, offset, length)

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
        contents = self.unit_files.checked(form, slot)
        if not self.checksums.agrees(unit, contents.checksum):
            raise BadCopyError("it differs from what was last fetched")
        return contents if stays_packed else self.unit_files.unpacked(unit, contents)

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
