"""A home's drives: the list of them, and the watch for those that go and come back."""

import contextlib
import itertools
import logging
import shutil
import threading
import weakref
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec

from deltafin.tiers.drives import speed, volumes
from deltafin.tiers.drives.drive import FOLDER, MARKER, Drive, DriveRecord, mark, read_marker
from deltafin.tiers.drives.health import Health
from deltafin.tiers.errors import InputError, SlotHeld, StoreError, attempt
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder, read_record, sweep_beside, write_record
from deltafin.tiers.system.hung_calls import HungCallGuard

log = logging.getLogger(__name__)

VERSION = 1
LOOK_EVERY_S = 2.0
MEASURE_S = 30.0


class _DriveList(msgspec.Struct):
    version: int
    home: DriveRecord
    added: list[DriveRecord]


class Tenant(Protocol):
    def scan(self, drive: Drive) -> None:
        """Learns what a drive holds, before it is used."""


class DriveSet:
    def __init__(self, home: Home, is_writer: bool = True) -> None:
        """Only the daemon is the writer. Others just glance, and wait little for a hung drive."""
        self.is_writer = is_writer
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.lock = threading.RLock()
        """Held while the list changes, or a drive or a tenant is being taken in."""
        self._home = home
        self._bell = threading.Event()
        for path in (home.drives, home.drive / MARKER) if is_writer else ():
            sweep_beside(path)
        try:
            record = read_record(home.drives, _DriveList, VERSION)
        except (FileNotFoundError, NotADirectoryError):
            record = _DriveList(VERSION, DriveRecord(), [])
        patience = None if is_writer else volumes.GLANCE_S
        self.own = Drive(record.home, home.drive)
        self.all = [self.own, *(Drive(entry, Path(entry.path), patience) for entry in record.added)]

    def watch(self) -> None:
        arguments = weakref.ref(self), self._bell
        threading.Thread(target=_watch, args=arguments, name="drives", daemon=True).start()

    def look_soon(self) -> None:
        self._bell.set()

    def look(self, avoid: Collection[str] = ()) -> None:
        with self.lock:
            for drive in self.all:
                if drive.name in avoid:
                    drive.fault = "hung"
                else:
                    self._look_at(drive)

    def health(self) -> list[Health]:
        """From memory, so it never waits. The home's own is left out once it was removed."""
        return [d.health() for d in self.all if not (d.is_home and d.entry.is_draining)]

    @property
    def away(self) -> list[Drive]:
        return [drive for drive in self.all if not drive.is_up]

    def require_all(self) -> None:
        """Absent is not empty: what it holds must be neither fetched again nor forgotten."""
        self.look()
        for drive in self.all:
            drive.forgive()
        for drive in self.away:
            give_up = f" To give it up, run `deltafin drives remove --forget {drive.name!r}`."
            raise StoreError(f"{drive.problem}{'' if drive.is_home else give_up}")

    def prepare(self) -> None:
        """Makes the home's own drive. Refuses one of a later format."""
        mark(private_folder(self.own.root))

    def find(self, path: Path) -> Drive | None:
        return next((d for d in self.all if path in d.paths), None)

    def candidate(self, path: Path) -> Drive:
        """The drive that `add` would make of a folder, measured and with nothing stored."""
        guard = HungCallGuard(f"The drive {path}", MEASURE_S)

        def look() -> Drive:
            if not path.is_dir():
                raise InputError(f"{path} is not a folder: mount the drive, or make the folder.")
            root = path if (path / MARKER).exists() else path / FOLDER
            with contextlib.suppress(FileNotFoundError):
                if read_marker(root) == read_marker(self.own.root):
                    raise InputError(f"{root} is the home's own drive, or a copy: name another.")
            drive = Drive(DriveRecord("new", str(root), speed.measure(root)), root)
            drive.space, drive.fault = volumes.read_space(path), None
            return drive

        with _writing(path):
            return guard.call(look)

    def add(self, path: Path) -> Drive:
        """Also takes back a drive that has moved or was being emptied. Measures all anew."""
        drive = self.own if self.find(path) is self.own else self.candidate(path)
        self.measure()
        with self.lock, _writing(path):
            if drive is not self.own:
                root = drive.root
                identity = drive.run(lambda: (mark(root), root.stat().st_ino))
                drive = self._take_in(drive, *identity)
            drive.entry.is_draining = False
            self.save()
            self._look_at(drive)
        return drive

    def measure(self) -> None:
        """Shares follow the speeds' ratios, and a stored speed may come from another method."""
        for drive in self.all:
            if drive.is_up and (found := measured(drive)):
                drive.entry.speed = drive.throughput.speed = found

    def drop(self, drive: Drive) -> None:
        """Takes a drive off the list, and leaves its files."""
        with self.lock:
            drive.entry.is_draining = True
            self.all = [other for other in self.all if other is not drive or other.is_home]
            self.save()

    def remove_model(self, model: str) -> None:
        """Deletes its units, and those of what was derived from it."""
        for drive in self.all:
            self.remove_from(drive, model)

    def remove_from(self, drive: Drive, model: str) -> None:
        with _writing(Path(drive.name)):
            folders = drive.run(lambda: list(drive.root.glob(f"{model}*")))
            for folder in folders:
                # Layer by layer, since deleting a terabyte in one call would look like a hang.
                for part in [*drive.run(lambda f=folder: list(f.glob("*/"))), folder]:  # type: ignore[misc]
                    drive.change(lambda part=part: _delete(part))  # type: ignore[misc]

    def save(self) -> None:
        added = [drive.entry for drive in self.all if not drive.is_home]
        with _writing(self._home.root):
            write_record(self._home.drives, _DriveList(VERSION, self.own.entry, added))

    def _take_in(self, new: Drive, id: str, inode: int) -> Drive:
        drive = next((drive for drive in self.all if drive.entry.id == id), None)
        if drive is None:
            # A drive whose marker was lost has a new one now, and its units are still good.
            self.all = [*(other for other in self.all if other.root != new.root), new]
            drive = new
        if drive is new or drive.root != new.root:
            drive.fault = "absent"
            drive.move_to(new.root)
        drive.entry = DriveRecord(id, str(new.root), new.speed, inode=inode)
        drive.throughput.speed = new.speed
        return drive

    def _look_at(self, drive: Drive) -> None:
        fault = drive.look()
        # Whatever the fault: an empty mount point may also be one that only root can enter.
        if root := _find_moved(drive, is_lost=bool(fault)):
            drive.fault = fault or "absent"
            drive.move_to(root)
            fault = drive.look()
        if drive.fault and not fault:
            try:
                for tenant in list(self.tenants):
                    tenant.scan(drive)
            except (OSError, StoreError) as error:
                fault = "denied" if isinstance(error, PermissionError) else "failing"
        was, drive.fault = drive.fault, fault
        if fault != was and not drive.is_home:
            log.info(drive.problem or f"The drive {drive.name} is in use.")


def measured(drive: Drive) -> float | None:
    with contextlib.suppress(OSError, SlotHeld):  # A full or failing drive is why others are added.
        return HungCallGuard(drive.name, MEASURE_S).call(partial(speed.measure, drive.root))
    return None


def _find_moved(drive: Drive, is_lost: bool) -> Path | None:
    """The path that it was added with comes first. A backup has its marker too, and is not it."""
    added = Path(drive.entry.path)

    def is_it(root: Path, is_likely: bool) -> bool:
        is_same = is_likely or root.stat().st_ino == drive.entry.inode
        return is_same and read_marker(root) == drive.entry.id

    if drive.is_home or (drive.root == added and not is_lost):
        return None
    others = volumes.other_paths(added) if is_lost else ()
    for volume, root, is_likely in itertools.chain([(added, added, True)], others):
        with contextlib.suppress(OSError, StoreError):
            if root != drive.root and volumes.glance(volume).call(partial(is_it, root, is_likely)):
                return root
    return None


def _delete(path: Path) -> None:
    # Twice, since macOS deletes a `._` file together with the file that it describes.
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir():
        shutil.rmtree(path)


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "check that it is mounted for writing, has room, and is allowed to Deltafin."
    return attempt(f"write to {path}", remedy)


def _watch(reference: "weakref.ref[DriveSet]", bell: threading.Event) -> None:
    while drives := reference():
        try:
            drives.look()
        except Exception:
            log.exception("Looking at the drives failed")
        del drives  # Or this thread would keep it alive.
        bell.wait(LOOK_EVERY_S)
        bell.clear()
