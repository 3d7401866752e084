"""The SQLite file of the conversations: its tables, transactions and failures."""

import contextlib
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from deltafin.tiers.drives.volumes import prepare_private_folder
from deltafin.tiers.errors import StoreError, explained
from deltafin.tiers.system.files import check_version, is_flipped, open_private
from deltafin.tiers.system.records import DamagedError

VERSION, WITH_IMAGES = 1, 2
"""The first image raises it, since a release that does not know them would not delete them."""
PATIENCE_S = 10.0
"""For another process's transaction."""

_RECORD = "record BLOB NOT NULL, checksum TEXT NOT NULL"
_PART = f"conversation TEXT, position INTEGER, {_RECORD}, PRIMARY KEY (conversation, position)"
PARTS = "turns", "files", "results"
_TABLES = {
    "conversations": f"id TEXT PRIMARY KEY, name TEXT UNIQUE, asked_at REAL, {_RECORD}",
    **dict.fromkeys(PARTS, _PART),
}
# The record comes last, so that the other columns are read without following its pages.
_IMAGES = (
    "conversation TEXT, digest TEXT, position INTEGER, media_type TEXT, checksum TEXT NOT NULL, "
    "record BLOB NOT NULL, PRIMARY KEY (conversation, digest)"
)
_DAMAGE = (
    *(sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
    *(sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT),
)
_BUSY = "resume or end the program that is suspended while it uses them"
_REMEDIES = {sqlite3.SQLITE_FULL: "free some space", sqlite3.SQLITE_BUSY: _BUSY}

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]


class Database:
    """Any thread may use it. The file is open only for a transaction, so it can be deleted."""

    def __init__(self, path: Path | None) -> None:
        """Without a path, all stays in this process's memory."""
        self.path = path
        self._turn = threading.Lock()
        self._memory = None if path else _connect(":memory:")

    def read(self, work: Work[Result]) -> Result:
        """No other process commits meanwhile."""
        return self._run(work, "DEFERRED", creates=False)

    def write(self, work: Work[Result], creates: bool = False) -> Result:
        """Unless it `creates` the file, it finds no rows where there is none."""
        return self._run(work, "IMMEDIATE", creates)

    def delete(self, within: sqlite3.Connection | None = None) -> None:
        """It needs no room. `within` a transaction, no other process's commit is lost by it."""
        # One that found no file holds no lock, and another may have made the file since.
        if within is None or within.execute("PRAGMA database_list").fetchone()[2]:
            for path in reversed(self._files()):
                path.unlink(missing_ok=True)

    def size(self) -> int:
        size = 0
        for path in self._files():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                size += path.stat().st_size
        return size

    def _files(self) -> list[Path]:
        return [self.path, self.path.with_name(f"{self.path.name}-journal")] if self.path else []

    def _run(self, work: Work[Result], mode: str, creates: bool) -> Result:
        try:
            with self._turn:
                try:
                    return self._attempt(work, mode, creates)
                except sqlite3.Error as error:
                    # One error may be the cable's, and SQLite takes a failed read for damage.
                    if _code(error) not in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CORRUPT):
                        raise
                    return self._attempt(work, mode, creates)
        except OSError as error:
            raise StoreError(explained(error)) from error
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._failure(error) from error

    def _attempt(self, work: Work[Result], mode: str, creates: bool) -> Result:
        with contextlib.ExitStack() as stack:
            connection = self._memory or stack.enter_context(
                contextlib.closing(_connect(self._address(creates, stack)))
            )
            with connection:
                if creates and not self._version(connection):
                    connection.execute("PRAGMA auto_vacuum = FULL")  # Deleting gives room back.
                connection.execute(f"BEGIN {mode}")
                if not self._version(connection):
                    _create_tables(connection, is_lasting=creates or not self.path)
                return work(connection)

    def _address(self, creates: bool, stack: contextlib.ExitStack) -> str:
        path = self.path
        assert path
        if creates and not path.exists():
            prepare_private_folder(path.parent)
        if not (creates or path.exists()):
            return ":memory:"
        stack.enter_context(_alone_in(path.parent))
        if not path.exists():
            if not creates:
                return ":memory:"
            # SQLite would make it readable by all, and its journal takes the same mode.
            os.close(open_private(str(path), os.O_CREAT | os.O_EXCL))
        return f"{path.as_uri()}?mode=rw"

    def _version(self, connection: sqlite3.Connection) -> int:
        """0 if it has no tables yet."""
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        is_damaged = any(is_flipped(found % 2**32, each) for each in (VERSION, WITH_IMAGES))
        if self.path and not is_damaged:
            check_version(self.path, found, WITH_IMAGES)
        return int(found or connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])

    def _failure(self, error: Exception) -> StoreError:
        code = _code(error)
        if code in _DAMAGE:
            return DamagedError(
                f"{self.path} is damaged ({error}): move it away, and the `.recover` command of "
                "`sqlite3` may still read it there."
            )
        remedy = _REMEDIES.get(code, "check its drive and its permissions")
        return StoreError(f"Cannot use {self.path} ({error}): {remedy}, and try again.")


def has_images(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'images'").fetchone())


def prepare_for_images(connection: sqlite3.Connection) -> None:
    """Within the transaction that stores one, so that a kill leaves the old version whole."""
    if not has_images(connection):
        connection.execute(f"CREATE TABLE images ({_IMAGES})")
        connection.execute(f"PRAGMA user_version = {WITH_IMAGES}")


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)) & 0xFF


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """SQLite's own locks go with a deleted file, whose users would share the next one's journal."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + PATIENCE_S
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise StoreError(f"The conversations are locked: {_BUSY}, and try again.")
            time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


def _connect(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        address, PATIENCE_S, isolation_level=None, check_same_thread=False, uri=True
    )
    # Deleted text is overwritten, no copy goes to /tmp, and on macOS commits outlast a power cut.
    for setting in ("secure_delete = ON", "temp_store = MEMORY", "fullfsync = ON"):
        connection.execute(f"PRAGMA {setting}")
    return connection


def _create_tables(connection: sqlite3.Connection, is_lasting: bool) -> None:
    for name, columns in _TABLES.items():
        connection.execute(f"CREATE {'' if is_lasting else 'TEMP'} TABLE {name} ({columns})")
    if is_lasting:
        connection.execute(f"PRAGMA user_version = {VERSION}")
