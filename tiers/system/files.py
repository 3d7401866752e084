"""Reads and writes files: private folders, atomic writes, formats' versions and users' text."""

import codecs
import contextlib
import errno
import fcntl
import glob
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from deltafin.tiers.errors import InputError, StoreError, attempt
from deltafin.tiers.system.mounts import absent_volume

PARTIAL = ".partial"
_WRITER = re.compile(rf".*\.(\d{{1,9}})-[0-9a-f]+{re.escape(PARTIAL)}")

Result = TypeVar("Result")


def private_folder(path: Path, parents: bool = False) -> Path:
    """Makes `path` a folder that only this user can enter. A deleted home stays deleted."""
    with attempt(f"use the folder {path}", "set DELTAFIN_HOME to one that you can write to."):
        if not path.exists() and (point := absent_volume(path)):
            raise StoreError(
                f"Nothing is mounted on {point}: plug its drive in, or make the folder {path} "
                "if it is meant to be on the boot disk."
            )
        path.mkdir(mode=0o700, parents=parents, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise StoreError(f"{path} belongs to another user: set DELTAFIN_HOME to your own.")
        if stat.S_IMODE(status.st_mode) & 0o077:
            path.chmod(0o700)
    return path


def open_private(path: str, flags: int) -> int:
    """An `opener` for files that only this user can read."""
    return os.open(path, flags, 0o600)


def sync(descriptor: int) -> None:
    """Makes a file outlast a power cut. On macOS it empties the whole drive's cache, slowly."""
    # There fsync stops at that cache, and some file systems lack the full form.
    if (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)


def bypass_cache(descriptor: int) -> bool:
    """On macOS, keeps what passes through a file out of the system's cache. Says if it did."""
    if (no_cache := getattr(fcntl, "F_NOCACHE", None)) is not None:
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, no_cache, 1)
            return True
    return False


def sync_folder(path: Path, how: Callable[[int], None] = sync) -> None:
    """Makes the renames in a folder durable, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            how(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def atomic_file(
    path: Path, is_durable: bool = True, check: Callable[[Path], None] | None = None
) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on the disk.

    Unless `is_durable`, a power cut in the next seconds may undo the naming, and on macOS damage
    the file. `check` is for one that replaces the only copy: it sees the file, flushed in full,
    before it is named, and may raise.
    """
    temporary = partial_path(path)
    try:
        with open(temporary, "xb", opener=open_private) as file:
            bypass_cache(file.fileno())
            yield file
            file.flush()
            (sync if is_durable or check else os.fsync)(file.fileno())
            if sys.platform == "linux":
                # The daemon has its own cache; a second copy would only crowd it.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if check:
            check(temporary)
        temporary.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename in (None, temporary, str(temporary)):
            error.filename = str(path)
        raise
    if is_durable:
        sync_folder(path.parent)


def partial_path(path: Path) -> Path:
    """A name for `path` while it is being written. It says by which process."""
    return path.with_name(f"{path.name}.{os.getpid()}-{secrets.token_hex(4)}{PARTIAL}")


def sweep(folder: Path, name: str | None = None) -> None:
    """Deletes the half-written files of processes that were killed: all, or those of one file."""
    with contextlib.suppress(OSError):
        for leftover in list(folder.glob(f"{glob.escape(name) if name else '*'}.*{PARTIAL}")):
            if is_leftover(leftover.name):
                with contextlib.suppress(OSError):
                    leftover.unlink()


def is_leftover(name: str) -> bool:
    writer = _WRITER.fullmatch(name)
    return name.endswith(PARTIAL) and not (writer and _is_alive(int(writer[1])))


def _is_alive(pid: int) -> bool:
    import psutil  # Slow to import, and seldom needed.

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class NewerFormatError(StoreError):
    """Something stored was written by a later release, and must be left as it is."""


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise NewerFormatError(
            f"{path} has format {found}, and this release reads up to {known}: upgrade Deltafin."
        )


def twice(action: Callable[[], Result]) -> Result:
    """One error may be the cable's, and giving up a drive for it would cost a download."""
    try:
        return action()
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    return action()


def is_flipped(found: int, known: int) -> bool:
    """Whether one flipped bit makes that version of a known one."""
    return (found ^ known).bit_count() == 1


def decode_text(data: bytes, name: str) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 as PowerShell writes; any line ends."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 text (see byte {error.start}): save it as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text (it has a NUL byte): save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
