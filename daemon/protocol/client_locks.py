"""The file that each client locks while it lives: how one is made, and how strays are cleared."""

import contextlib
import os
import secrets
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

from deltafin.tiers.system.locks import try_lock


def new_identity() -> str:
    return f"{os.getpid()}-{secrets.token_hex(8)}"


def lock_new_file(folder: Path) -> tuple[str, BinaryIO]:
    """A client's identity, and its lock."""
    while True:
        path = folder / new_identity()
        if lock := try_lock(path):
            # Between its making and its locking, the daemon may have taken it for a stray.
            if path.exists():
                return path.name, lock
            lock.close()


def clear_strays(folder: Path, known: Container[bytes]) -> None:
    """Deletes the files of clients that died before their first message."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            with contextlib.suppress(OSError):
                if os.fsencode(path.name) not in known and (lock := try_lock(path)):
                    with lock:  # Under the lock, or its client could get it in between.
                        path.unlink()
