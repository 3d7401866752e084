"""Reads and writes files: private folders, atomic writes, versioned records and users' text."""

import codecs
import contextlib
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from deltafin.tiers.errors import InputError, StoreError, attempt
from deltafin.tiers.system.mounts import absent_volume

PARTIAL = ".partial"

Record = TypeVar("Record", bound=msgspec.Struct)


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
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")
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
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if is_durable:
        sync_folder(path.parent)


def sweep_beside(path: Path) -> None:
    """Deletes what a killed `atomic_file` left. Only for the file's one writer, between writes."""
    with contextlib.suppress(OSError):
        for leftover in path.parent.glob(f"{path.name}.*{PARTIAL}"):
            leftover.unlink()


def write_record(path: Path, record: msgspec.Struct) -> None:
    with atomic_file(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


class Versioned(msgspec.Struct):
    version: int


def read_record(path: Path, kind: type[Record], version: int) -> Record:
    """Reads a JSON record, refusing one that a later release wrote."""
    data = path.read_bytes()
    try:
        check_version(path, msgspec.json.decode(data, type=Versioned).version, version)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreError(f"{path} is damaged ({error}): move it away and try again.") from error


class NewerFormatError(StoreError):
    """Something stored was written by a later release, and must be left as it is."""


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise NewerFormatError(
            f"{path} has format {found}, and this release reads up to {known}: upgrade Deltafin."
        )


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
