"""Which servers run on a home. Each holds a lock as proof of life, with a record beside it."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from deltafin.client.control.lan import reachable, url_of
from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder, sweep
from deltafin.tiers.system.locks import is_locked, try_lock
from deltafin.tiers.system.records import checked_fields, write_record

VERSION = 1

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
    # A name of its own, so that a killed server's record never looks alive again.
    path = home.servers / f"{time.time_ns()}-{secrets.token_hex(4)}.json"
    # One in a terminal answers on a full disk too. Any other could be neither found nor stopped.
    tolerated = (OSError, StoreError) if mode == "foreground" else ()

    def publish(serving: Serving | None) -> None:
        with contextlib.suppress(*tolerated):
            write_record(path, ServerRecord(VERSION, os.getpid(), mode, serving), is_durable=False)

    with contextlib.ExitStack() as stack:
        stack.callback(_remove, path)
        with contextlib.suppress(*tolerated):
            home.prepare()
            sweep(private_folder(home.servers))
            for other in home.servers.glob("*.json"):
                if not is_locked(_lock_of(other)):
                    _remove(other)
            if lock := try_lock(_lock_of(path)):
                stack.enter_context(lock)
        publish(None)
        yield publish


def _lock_of(record: Path) -> Path:
    return record.with_suffix(".lock")


def _remove(record: Path) -> None:
    for path in (_lock_of(record), record):
        with contextlib.suppress(OSError):
            path.unlink()
