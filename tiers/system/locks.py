"""File locks as proof of life: the kernel frees one when its process dies, and only then."""

import fcntl
from pathlib import Path
from typing import BinaryIO

from deltafin.tiers.system.files import open_private


def try_lock(path: Path) -> BinaryIO | None:
    """The open file, whose lock lasts until it is closed; None if another holds it."""
    file = open(path, "a+b", buffering=0, opener=open_private)  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return is_held(file)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_held(file: BinaryIO) -> bool:
    """Whether another holds the lock of an open file, even one that has lost its name."""
    try:
        # Shared, so that two who ask at once do not mistake each other for the holder.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False
