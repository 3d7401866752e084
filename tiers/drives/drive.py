"""One drive: a folder that is known by its marker, and how it is doing."""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from deltafin.tiers.drives import volumes
from deltafin.tiers.drives.health import Health
from deltafin.tiers.drives.throughput import Throughput
from deltafin.tiers.errors import SlotHeld, StoreError
from deltafin.tiers.system.files import NewerFormatError, sync_folder
from deltafin.tiers.system.hung_calls import HungCallGuard
from deltafin.tiers.system.records import DamagedError, encode_record, keep_file, read_record

VERSION = 1
MARKER = "drive.json"
LIST = "drives.json"
"""A copy of the home's list of drives."""
COPIES = "records"
"""Among a model's units: a copy of its folder in the home."""
FOLDER = "deltafin.noindex"  # The suffix keeps Spotlight out.
ASSUMED_SPEED = 1e9
REST_S = 30.0
"""How long a drive that refused a write is left alone."""

Result = TypeVar("Result")

_REMEDIES = {
    "absent": "is absent: plug it in",
    "hung": "does not answer: check its cable and power",
    "denied": "is denied to Deltafin: check its permissions, on macOS under Privacy & Security",
    "failing": "gives errors: check its cable, and its file system",
    "newer": "was written by a later release: upgrade Deltafin",
    "read-only": "is read-only: mount it for writing, or check its permissions",
    "full": "is full: free some space",
    "draining": "is being emptied: finish with `deltafin drives remove`",
}


class Marker(msgspec.Struct):
    """Says that a folder is a drive, and which, under whatever path it is mounted."""

    version: int
    id: str


class DriveRecord(msgspec.Struct):
    """What the home remembers of a drive. Its own has neither id nor path."""

    id: str = ""
    path: str = ""
    speed: float | None = None
    is_draining: bool = False
    inode: int = 0
    """Of its folder, which tells it from a backup under an unrelated path."""


def read_marker(root: Path) -> str:
    """The drive's id, which its copy of the list has too."""
    try:
        return read_record(root / MARKER, Marker, VERSION).id
    except (FileNotFoundError, DamagedError):
        with contextlib.suppress(FileNotFoundError, DamagedError):
            return read_record(root / LIST, Marker, VERSION).id
        raise


def mark(root: Path) -> str:
    """Makes `root` a drive if it is not one yet, and gives its id."""
    root.mkdir(mode=0o700, exist_ok=True)
    try:
        id, is_new = read_marker(root), False
    except (FileNotFoundError, DamagedError):
        id, is_new = secrets.token_hex(8), True
    # A known drive that takes no write is still a drive.
    with contextlib.nullcontext() if is_new else contextlib.suppress(OSError):
        keep_file(root / MARKER, encode_record(Marker(VERSION, id)))
    if is_new:
        volumes.keep_out_of_backups(root)
    return id


class Drive:
    """Only `run`, `change` and `look` touch it, so the rest is safe on the daemon's own thread."""

    def __init__(self, entry: DriveRecord, root: Path, patience_s: float | None = None) -> None:
        self.entry = entry
        self.throughput = Throughput(self.speed)
        self.space = volumes.Space()
        self.fault: str | None = "absent"
        """Why it cannot be read."""
        self.is_of_other_home = False
        """Another home has it too, so what lies there is not all this one's."""
        self._refusal = "", 0.0
        self._patience_s = patience_s
        self.move_to(root)

    def move_to(self, root: Path) -> None:
        self.root = root
        self.guard = HungCallGuard(f"The drive {self.name}", self._patience_s)

    @property
    def is_home(self) -> bool:
        return not self.entry.id

    @property
    def name(self) -> str:
        return str(self.root.parent if self.is_home or self.root.name == FOLDER else self.root)

    @property
    def paths(self) -> set[Path]:
        """What its user may call it: also the path that it was added with."""
        roots = {self.root, Path(self.entry.path or self.root)}
        return {Path(self.name), *roots, *(root.parent for root in roots if root.name == FOLDER)}

    @property
    def speed(self) -> float:
        return self.entry.speed or ASSUMED_SPEED

    @property
    def is_up(self) -> bool:
        return self.fault is None and not self.guard.is_hung

    @property
    def is_ours(self) -> bool:
        """Whether it can be read, and has this home's copies."""
        return self.is_up and not self.is_of_other_home

    @property
    def state(self) -> str:
        refusal, until = self._refusal
        if not self.is_up:
            return self.fault if self.fault and not self.guard.is_hung else "hung"
        if self.entry.is_draining:
            return "draining"
        if self.space.is_read_only:
            return "read-only"
        if time.monotonic() < until:
            return refusal
        return "full" if self.space.room <= 0 else "ok"

    @property
    def problem(self) -> str | None:
        state = self.state
        return None if state == "ok" else f"The drive {self.name} {_REMEDIES[state]}."

    def takes(self, size: int, below_floor: bool = False) -> bool:
        room = self.space.free if below_floor else self.space.room
        return self.state in ("ok", "full") and room >= size

    def health(self) -> Health:
        free = self.space.free if self.is_up else 0
        whose = self.is_home, self.is_of_other_home
        return Health(self.name, self.state, self.problem, self.entry.speed, free, *whose)

    def run(self, action: Callable[[], Result]) -> Result:
        """If the home hangs, so does the daemon, and a thread would only cost time."""
        return action() if self.is_home else self.guard.call(action)

    def change(self, action: Callable[[], None]) -> None:
        """Writes or deletes, unless the path is now an empty mount point or another drive."""

        def checked() -> None:
            if fault := self._find_fault():
                self.fault = fault
                raise OSError(errno.ENODEV, f"it is {fault}")
            try:
                action()
            finally:
                with contextlib.suppress(OSError):
                    self.space = volumes.read_space(self.root)

        try:
            self.run(checked)
        except SlotHeld:
            raise OSError(errno.ETIMEDOUT, "it does not answer") from None
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
                self._refusal = "read-only", time.monotonic() + REST_S
            elif error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.space = replace(self.space, free=0)
            raise

    def flush(self) -> None:
        """Empties the drive's own cache, as a unit's write on macOS does not. Raises SlotHeld."""
        self.run(lambda: sync_folder(self.root))

    def forgive(self) -> None:
        """Lets the next write try again."""
        self._refusal = "", 0.0

    def look(self) -> str | None:
        """Reads the marker and the free space. Returns why the drive cannot be read."""
        try:
            return self.run(self._find_fault)
        except SlotHeld:
            return "hung"

    def _find_fault(self) -> str | None:
        try:
            # The home's own is made at the first download, and is never elsewhere.
            folder = volumes.existing(self.root) if self.is_home else self.root
            try:
                if read_marker(self.root) != self.entry.id and not self.is_home:
                    return "absent"
            except (FileNotFoundError, NotADirectoryError):
                if not self.is_home:
                    return "absent"
            except NewerFormatError:
                return "newer"
            except StoreError:
                if not self.is_home:
                    return "failing"
            self.space = volumes.read_space(folder)
        except PermissionError:
            return "denied"
        except OSError:
            return "failing"
        return None
