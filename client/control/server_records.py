"""Which servers run on a home. Each holds a lock as proof of life, with a record beside it."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from deltafin.client.control.lan import reachable, url_of
from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder, sweep
from deltafin.tiers.system.locks import is_locked, try_lock
from deltafin.tiers.system.records import checked_fields, encode_record, keep_file

VERSION = 1
KEEP_EVERY_S = 1.0

Mode = Literal["foreground", "detached", "service"]


class Serving(msgspec.Struct, frozen=True):
    model: str
    host: str
    """The address that is bound, which may be a wildcard."""
    port: int
    has_key: bool
    token: str

    def urls(self) -> list[str]:
        """Looked up each time, since a laptop changes networks."""
        return [url_of(address, self.port) for address in reachable(self.host)]


class ServerRecord(msgspec.Struct, frozen=True):
    """Every version keeps these fields, so that any release can stop any server."""

    version: int
    pid: int
    mode: Mode
    serving: Serving | None = None
    """None while it starts."""

    def as_dict(self) -> dict[str, Any]:
        """Without the token."""
        urls = self.serving.urls() if self.serving else []
        model = self.serving.model if self.serving else None
        url = urls[0] if urls else None
        return {"pid": self.pid, "mode": self.mode, "model": model, "url": url, "urls": urls}


def find_servers(home: Home) -> list[ServerRecord]:
    """The one in the background first, then the others by age."""
    records = []
    for path in sorted(home.servers.glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            if is_locked(_lock_of(path)):
                fields = checked_fields(path, path.read_bytes(), None)
                records.append(msgspec.convert(fields, ServerRecord))
    return sorted(records, key=lambda record: record.mode == "foreground")


def background_server(home: Home) -> ServerRecord | None:
    return next((each for each in find_servers(home) if each.mode != "foreground"), None)


@contextlib.contextmanager
def registered(home: Home, mode: Mode) -> Iterator[Callable[[Serving | None], None]]:
    """Lists this process as starting. Gives the function by which it says where it answers."""
    with contextlib.closing(_Registration(home, mode)) as registration:
        registration.begin()
        yield registration.publish


class _Registration:
    """This process's lock and record. They are made again if lost, or nothing could stop it."""

    def __init__(self, home: Home, mode: Mode) -> None:
        self._home, self._record = home, ServerRecord(VERSION, os.getpid(), mode)
        # A name of its own, so that a killed server's record never looks alive again.
        self._path = home.servers / f"{time.time_ns()}-{secrets.token_hex(4)}.json"
        # One in a terminal answers on a full disk too. Others could be neither found nor stopped.
        self._tolerated = (OSError, StoreError) if mode == "foreground" else ()
        self._held: BinaryIO | None = None
        self._is_closed, self._writing = threading.Event(), threading.Lock()

    def begin(self) -> None:
        with contextlib.suppress(*self._tolerated):
            self._home.prepare()
            _clear_dead(private_folder(self._home.servers))
        self.publish(None)
        threading.Thread(target=self._watch, name="deltafin-record", daemon=True).start()

    def publish(self, serving: Serving | None) -> None:
        record = msgspec.structs.replace(self._record, serving=serving)
        with self._writing:
            with contextlib.suppress(*self._tolerated):
                self._keep(record)
            self._record = record  # Only now, or a server that gives up would be said to answer.

    def close(self) -> None:
        self._is_closed.set()
        with self._writing:
            self._release()
            _remove(self._path)

    def _watch(self) -> None:
        while not self._is_closed.wait(KEEP_EVERY_S):
            with self._writing, contextlib.suppress(OSError, StoreError):
                if not self._is_closed.is_set():
                    self._keep(self._record)

    def _keep(self, record: ServerRecord) -> None:
        private_folder(self._path.parent)
        if not (self._held and _lock_of(self._path).exists()):
            self._release()
            self._held = try_lock(_lock_of(self._path))
        keep_file(self._path, encode_record(record), is_durable=False)

    def _release(self) -> None:
        if self._held:
            self._held.close()
        self._held = None


def _clear_dead(folder: Path) -> None:
    """A killed server may have left either of its two files alone."""
    sweep(folder)
    for path in (*folder.glob("*.json"), *folder.glob("*.lock")):
        if not is_locked(_lock_of(path)):
            _remove(path.with_suffix(".json"))


def _lock_of(record: Path) -> Path:
    return record.with_suffix(".lock")


def _remove(record: Path) -> None:
    for path in (_lock_of(record), record):
        with contextlib.suppress(OSError):
            path.unlink()
