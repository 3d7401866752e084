"""Starts and stops a home's server in the background: detached, or as a service."""

import contextlib
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from deltafin.client.control.background import start_in_background
from deltafin.client.control.launch import SERVICE_START_S, ends, may_live
from deltafin.client.control.server_records import ServerRecord, background_server
from deltafin.client.control.service import Service, installed_service
from deltafin.client.control.service_files import SERVER
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.system.locks import is_locked

ERROR = "error: "
LOOK_EVERY_S = 0.05
RECORD_WAIT_S = 10.0
FULL_BELOW = 65536

Relay = Callable[[str], None]


def detach_server(
    home: Home, flags: Sequence[str], environment: Mapping[str, str], relay: Relay
) -> tuple[ServerRecord, bool]:
    """The server once it answers, and whether this call started it. `relay` gets its notes."""
    home.prepare()
    notes = _LogTail(home.server_log, relay)
    child = start_in_background(["serve", "--detached", *flags], environment, home.server_log)
    try:
        record = _await_server(home, notes, lambda: child.poll() is None)
    except KeyboardInterrupt:
        child.terminate()
        raise
    return record, record.pid == child.pid


def start_server_service(service: Service, relay: Relay) -> ServerRecord:
    notes = _LogTail(service.log, relay)
    pid = service.start()
    deadline = time.monotonic() + SERVICE_START_S

    def may_come() -> bool:
        return may_live(pid) and (pid is not None or time.monotonic() < deadline)

    return _await_server(service.home, notes, may_come)


def await_server(home: Home) -> ServerRecord:
    """For one that something else has started."""
    record = background_server(home)
    service = installed_service(home, SERVER) if record and record.mode == "service" else None
    notes = _LogTail(service.log if service else home.server_log, lambda _: None)
    return _await_server(home, notes, lambda: False)


def stop_server(home: Home) -> int | None:
    """The pid of the background server that was stopped, after it has saved its work."""
    record = background_server(home)
    if service := installed_service(home, SERVER):
        # First, or the manager would restart one that is killed, or that crashed just now.
        with contextlib.suppress(DaemonError):  # A manager that is not there restarts nothing.
            service.halt()
    if not (record := record or _unlisted_server(home)):
        return None

    def is_listed() -> bool:
        return (now := background_server(home)) is not None and now.pid == record.pid

    for signals in (signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,):
        if ends("server", record.pid, is_listed, SERVER.stop_s, *signals):
            return record.pid
    raise DaemonError(f"The server (pid {record.pid}) does not stop: a drive may be hanging.")


def _unlisted_server(home: Home) -> ServerRecord | None:
    """One that holds the lock has no record as it starts, or until it has mended a damaged one."""
    deadline = time.monotonic() + RECORD_WAIT_S
    while not (record := background_server(home)) and is_locked(home.server_lock):
        if time.monotonic() > deadline:
            raise DaemonError(
                f"A server holds {home.server_lock} and has no record: end its process, "
                "or free some space and try again."
            )
        time.sleep(LOOK_EVERY_S)
    return record


class _LogTail:
    """Relays the lines that a log gets from now on, but keeps an error back."""

    def __init__(self, path: Path, relay: Relay) -> None:
        self.path, self._relay = path, relay
        self.error: str | None = None
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> None:
        lines: list[bytes] = []
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            if self.path.stat().st_size < self._offset:  # It was rotated.
                self._offset = 0
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for text in (line.decode(errors="replace").rstrip() for line in lines):
            if text.startswith(ERROR):
                self.error = text.removeprefix(ERROR)
            else:
                self._relay(text)


def _await_server(home: Home, notes: _LogTail, may_come: Callable[[], bool]) -> ServerRecord:
    """With no time limit, since a first start may download."""
    while True:
        is_coming, record = may_come(), background_server(home)
        notes.read()
        if record and record.serving:
            return record
        if not (record or is_coming):
            why = notes.error or _unlogged_cause(notes.path)
            raise DaemonError(f"The server could not start: {why}")
        time.sleep(LOOK_EVERY_S)


def _unlogged_cause(log: Path) -> str:
    """On a full disk, a server cannot log its error."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(log.parent).free < FULL_BELOW:
            return f"the disk of {log} is full: free some space, and try again."
    return f"see {log}, or run `deltafin serve` in a terminal."
