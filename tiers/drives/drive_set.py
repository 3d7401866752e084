"""A home's drives: the list of them, and the watch for those that go and come back."""

import contextlib
import itertools
import logging
import shutil
import threading
import weakref
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Protocol

from deltafin.tiers.drives import drive_list, speed, volumes
from deltafin.tiers.drives.drive import (
    COPIES,
    FOLDER,
    LIST,
    MARKER,
    Drive,
    DriveRecord,
    mark,
    read_marker,
)
from deltafin.tiers.drives.drive_list import VERSION, DriveList
from deltafin.tiers.drives.health import Health
from deltafin.tiers.errors import InputError, SlotHeld, StoreError, attempt
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder, sweep
from deltafin.tiers.system.hung_calls import HungCallGuard
from deltafin.tiers.system.records import (
    DamagedError,
    contents_of,
    encode_record,
    keep_file,
    read_record,
)

log = logging.getLogger(__name__)

LOOK_EVERY_S = 2.0
MEASURE_S = 30.0


class DriveScanner(Protocol):
    def scan(self, drive: Drive) -> None:
        """Learns what a drive holds, before it is used."""


class DriveSet:
    def __init__(self, home: Home, is_writer: bool = True) -> None:
        """Only the daemon is the writer. Others just glance, and wait little for a hung drive."""
        self.is_writer = is_writer
        self.scanners: weakref.WeakSet[DriveScanner] = weakref.WeakSet()
        self.lock = threading.RLock()
        """Held while the list changes, or a drive or a scanner is being taken in."""
        self._home = home
        self._is_due = threading.Event()
        self.news: list[str] = []
        """What was mended, as sentences that the user has yet to be told."""
        stored = drive_list.read_list(home)
        self._is_listed = stored is not None
        record = stored or DriveList(VERSION, DriveRecord(), [])
        if record.owner:
            self.news.append(f"{home.drives} was missing or damaged, and its copy is used.")
        patience = None if is_writer else volumes.GLANCE_S
        self.own = Drive(record.home, home.drive)
        self.all = [self.own, *(Drive(entry, Path(entry.path), patience) for entry in record.added)]

    def watch(self) -> None:
        arguments = weakref.ref(self), self._is_due
        threading.Thread(target=_watch, args=arguments, name="drives", daemon=True).start()

    def look_soon(self) -> None:
        self._is_due.set()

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
            others = (
                " If it has moved, `deltafin drives add` takes it back. To give it up, run "
                f"`deltafin drives remove --forget {drive.name!r}`."
            )
            raise StoreError(f"{drive.problem}{'' if drive.is_home else others}")

    def prepare(self) -> None:
        """Makes the home's own drive. Refuses one of a later format."""
        with _writing(self._home.root):
            mark(private_folder(self.own.root))

    def reclaim(self) -> bool:
        """A home with no list may have been lost. Takes back a volume that names it as its own."""
        for volume in () if self._is_listed else volumes.mounted():

            def is_ours(root: Path = volume / FOLDER) -> bool:
                copy = drive_list.read_copy(root)
                return copy is not None and copy.owner == str(self._home.root)

            with contextlib.suppress(SlotHeld):
                if volumes.glance(volume).call(is_ours):
                    self.add(volume)
                    self.news.append(f"The drive {volume} was this home's, and is used again.")
                    return True
        return False

    def find(self, path: Path) -> Drive | None:
        return next((d for d in self.all if path in d.paths), None)

    def candidate(self, path: Path) -> Drive:
        """The drive that `add` would make of a folder, measured and with nothing stored."""
        guard = HungCallGuard(f"The drive {path}", MEASURE_S)

        def look() -> Drive:
            if not path.is_dir():
                raise InputError(f"{path} is not a folder: mount the drive, or make the folder.")
            root = path if (path / MARKER).exists() or path.name == FOLDER else path / FOLDER
            with contextlib.suppress(FileNotFoundError, DamagedError):
                if read_marker(root) == read_marker(self.own.root):
                    raise InputError(f"{root} is the home's own drive, or a copy: name another.")
            drive = Drive(DriveRecord("new", str(root), speed.measure(root)), root)
            drive.space, drive.fault = volumes.read_space(path), None
            return drive

        with _writing(path):
            return guard.call(look)

    def add(self, path: Path, on_new: Callable[[Drive], None] = lambda drive: None) -> Drive:
        """Also takes back a drive that has moved or was being emptied. Measures all anew.

        `on_new` sees one that was not on the list, before anyone else can.
        """
        drive = self.own if self.find(path) is self.own else self.candidate(path)
        self.measure()
        with self.lock, _writing(path):
            before = list(self.all)
            if drive is not self.own:
                root = drive.root
                identity = drive.run(lambda: (mark(root), root.stat().st_ino))
                drive = self._take_in(drive, *identity)
                self._take_in_others(drive.run(lambda: drive_list.read_copy(root)))
            drive.entry.is_draining = False
            self.save()
            self.look()
            if drive not in before:
                on_new(drive)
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
            if drive.is_ours and not drive.is_home:
                with contextlib.suppress(OSError):  # It no longer belongs to this home.
                    drive.change(partial((drive.root / LIST).unlink, missing_ok=True))

    def remove_model(self, model: str) -> None:
        """Deletes its units, and those of what was derived from it."""
        for drive in self.all:
            self.remove_from(drive, model)

    def remove_from(self, drive: Drive, model: str) -> None:
        with _writing(Path(drive.name)):
            # The copy of its records goes last: until then it accounts for what is left.
            for folder in drive.run(lambda: sorted(drive.root.glob(f"{model}*"), reverse=True)):
                # Layer by layer, since deleting a terabyte in one call would look like a hang.
                for part in [*drive.run(partial(_parts, folder)), folder]:
                    drive.change(partial(_delete, part))

    def save(self) -> None:
        with self.lock, _writing(self._home.root):
            self._is_listed = True
            keep_file(self._home.drives, encode_record(self._list()))
            self.keep_list()

    def keep_list(self) -> None:
        """Writes the list, its copies and the markers again where they are lost or outdated."""
        with self.lock:
            if not (self.is_writer and self._is_listed):
                return
            with contextlib.suppress(OSError, StoreError):
                with contextlib.suppress(FileNotFoundError, DamagedError):
                    read_record(self._home.drives, DriveList, VERSION)  # Not over a later one.
                keep_file(self._home.drives, encode_record(self._list()))
            for drive in (d for d in self.all if d.is_ours and not d.space.is_read_only):
                try:
                    self._copy_list(drive)
                except (OSError, StoreError) as error:
                    log.warning("Cannot copy the list of drives to %s (%s).", drive.name, error)

    def _list(self, owner: str = "", id: str = "") -> DriveList:
        added = [drive.entry for drive in self.all if not drive.is_home]
        return DriveList(VERSION, self.own.entry, added, owner, id)

    def _copy_list(self, drive: Drive) -> None:
        root, data = drive.root, encode_record(self._list(str(self._home.root), drive.entry.id))
        if drive.is_home or drive.look() is None:
            drive.run(lambda: mark(private_folder(root) if drive.is_home else root))
        if drive.run(partial(contents_of, root / LIST)) != data:
            drive.change(partial(keep_file, root / LIST, data, is_durable=False))

    def _take_in_others(self, copy: DriveList | None) -> None:
        """One drive of a home that was lost brings back the others."""
        if self._is_listed or not copy or drive_list.is_of_other_home(copy, self._home):
            return
        known = {drive.entry.id for drive in self.all}
        others = [Drive(entry, Path(entry.path)) for entry in copy.added if entry.id not in known]
        self.all, self.own.entry.is_draining = [*self.all, *others], copy.home.is_draining
        self.news += [f"The drive {drive.name} belongs with it, and is added." for drive in others]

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
        if is_back := bool(drive.fault and not fault):
            try:
                drive.is_of_other_home = drive.run(partial(self._on_arrival, drive))
                for scanner in list(self.scanners):
                    scanner.scan(drive)
            except (OSError, StoreError) as error:
                fault = "denied" if isinstance(error, PermissionError) else "failing"
        was, drive.fault = drive.fault, fault
        if fault != was and not drive.is_home:
            log.info(drive.problem or f"The drive {drive.name} is in use.")
        if is_back:
            self.keep_list()

    def _on_arrival(self, drive: Drive) -> bool:
        """Tidies a drive that has come, and says whether it is another home's too."""
        if self.is_writer:
            sweep(drive.root)
        copy = None if drive.is_home else drive_list.read_copy(drive.root)
        return copy is not None and drive_list.is_of_other_home(copy, self._home)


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


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/"), key=lambda part: part.name == COPIES)


def _delete(path: Path) -> None:
    # Twice, since macOS deletes a `._` file together with the file that it describes.
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir():
        shutil.rmtree(path)


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "check that it is mounted for writing, has room, and is allowed to Deltafin."
    return attempt(f"write to {path}", remedy)


def _watch(reference: "weakref.ref[DriveSet]", is_due: threading.Event) -> None:
    while drives := reference():
        try:
            drives.look()
        except Exception:
            log.exception("Looking at the drives failed")
        del drives  # Or this thread would keep it alive.
        is_due.wait(LOOK_EVERY_S)
        is_due.clear()
