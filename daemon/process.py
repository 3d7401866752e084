"""The daemon as a process: its lock, its address, its log and its signals."""

import contextlib
import logging
import logging.handlers
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from deltafin.daemon import protocol
from deltafin.daemon.server import Options, Server
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.files import private_folder, write_record
from deltafin.tiers.home import Home
from deltafin.tiers.locks import is_locked, try_lock
from deltafin.tiers.machine import raise_file_limit

log = logging.getLogger(__name__)

LONGEST_SOCKET_PATH = 100  # macOS allows 104 bytes.
LOG_BYTES = 5_000_000
LOCK_WAIT_S = 5.0


def run_daemon(home: Home, options: Options, echo: bool = False) -> None:
    """Serves until it is told to stop. `echo` copies the log to standard error."""
    os.umask(0o077)
    raise_file_limit()
    home.prepare()
    try:
        with _sole_lock(home) as lock, _logging(home, echo):
            _serve(home, options, lock)
    except OSError as error:
        raise DaemonError(
            f"The daemon cannot use {error.filename or home.root} ({error.strerror}): "
            "free some space, or set DELTAFIN_HOME to another folder."
        ) from error


def _serve(home: Home, options: Options, lock: BinaryIO) -> None:
    def owns_home() -> bool:
        try:
            return os.path.samestat(os.fstat(lock.fileno()), home.lock.stat())
        except FileNotFoundError:
            return False

    home.address.unlink(missing_ok=True)
    _sweep_clients(home)
    socket = _socket_path(home)
    address = protocol.Address(protocol.VERSION, os.getpid(), secrets.token_hex(6), str(socket))
    server = Server(home, address, options)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: server.stop())
    write_record(home.address, address)
    log.info("Started with pid %d, listening at %s", address.pid, socket)
    try:
        server.run(owns_home)
    except Exception:
        log.exception("Crashed")
        raise
    finally:
        # In a home that was made anew, these belong to another daemon.
        if owns_home():
            home.address.unlink(missing_ok=True)
            socket.unlink(missing_ok=True)
    log.info("Stopped")


def _sole_lock(home: Home) -> BinaryIO:
    """Taken before the bind, since a second bind would steal the socket's path."""
    deadline = time.monotonic() + LOCK_WAIT_S
    # The holder may be a client that only looks, or a daemon that is starting or stopping.
    while not (lock := try_lock(home.lock)):
        other = protocol.find_daemon(home)
        time.sleep(0.05)
        if (other and other == protocol.find_daemon(home)) or time.monotonic() > deadline:
            pid = f" (pid {other.pid})" if other else ""
            raise DaemonError(f"deltafind is already running{pid}: `deltafind stop` ends it.")
    return lock


def _sweep_clients(home: Home) -> None:
    for path in home.clients.iterdir():
        # A young file may be one that its client is about to lock.
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > 60 and not is_locked(path):
                path.unlink()


def _socket_path(home: Home) -> Path:
    path = home.run / "daemon.sock"
    if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH:
        return path
    folder = Path(f"/tmp/deltafin-{os.geteuid()}")
    if folder.is_symlink():
        raise DaemonError(f"{folder} is a link, which another user may have made: remove it.")
    return private_folder(folder) / f"{xxhash.xxh3_64_hexdigest(os.fsencode(home.root))}.sock"


@contextlib.contextmanager
def _logging(home: Home, echo: bool) -> Iterator[None]:
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(
            home.log, maxBytes=LOG_BYTES, backupCount=2, encoding="utf-8"
        ),
        *([logging.StreamHandler(sys.stderr)] if echo else []),
    ]
    logger = logging.getLogger("deltafin")
    logger.setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()
