"""The daemon as a process: its lock, its address and its signals."""

import contextlib
import logging
import math
import os
import secrets
import signal
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

import xxhash

from deltafin.daemon import protocol
from deltafin.daemon.logs import StandardErrorLog, logging_to, rotating
from deltafin.daemon.loop import Daemon, DaemonOptions
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import DaemonError, DeltafinError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder
from deltafin.tiers.system.locks import try_lock
from deltafin.tiers.system.machine import raise_file_limit
from deltafin.tiers.system.records import encode_record, keep_file

log = logging.getLogger(__name__)

LONGEST_SOCKET_PATH = 100  # macOS allows 104 bytes.
LOCK_WAIT_S = 5.0
SPARE = 65536


class Crashed(DaemonError):
    """The daemon failed while it served, so a new one may well work."""


def run_daemon(
    home: Home, options: DaemonOptions, echo: bool = False, is_service: bool = False
) -> None:
    """Serves until it is told to stop. `echo` copies the log to standard error."""
    os.umask(0o077)
    raise_file_limit()
    home.prepare()
    try:
        echoes = [logging.StreamHandler(sys.stderr)] if echo else []
        with _sole_lock(home) as lock, logging_to(rotating(home.log), *echoes):
            _serve(home, options, lock, is_service)
    except OSError as error:
        raise DaemonError(
            f"The daemon cannot use {error.filename or home.root} ({error.strerror}): "
            "free some space, or set DELTAFIN_HOME to another folder."
        ) from error


def run_service(log_path: Path) -> int:
    """The exit code. It is 0 unless another try may help, since launchd never gives up."""
    os.umask(0o077)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The home's log remains.
            log_path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(logging_to(StandardErrorLog(log_path)))
        try:
            settings = load_settings()
            if not settings.home.root.is_dir():
                # Making it would fill the mount point of a drive that is unplugged.
                raise DaemonError(
                    f"The home folder {settings.home.root} is absent: plug in its drive, "
                    "or run `deltafind uninstall`."
                )
            for warning in settings.warnings:
                log.warning(warning)
            # As if on demand, so that the first client's --memory holds, but it never leaves.
            options = DaemonOptions(settings.memory, math.inf, listen=settings.listen)
            run_daemon(settings.home, options, is_service=True)
        except Crashed:
            return 1
        except DeltafinError as error:
            log.error("%s", error)
        except Exception:
            log.exception("Crashed")
            return 1
    return 0


def _serve(home: Home, options: DaemonOptions, lock: BinaryIO, is_service: bool) -> None:
    def owns_home() -> bool:
        try:
            return os.path.samestat(os.fstat(lock.fileno()), home.lock.stat())
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def keep_home() -> bool:
        """Without its address, no client could reach the daemon, or stop it."""
        if is_ours := owns_home():
            with contextlib.suppress(OSError):
                keep_file(home.address, published, is_durable=False)
        return is_ours

    home.sweep()
    home.address.unlink(missing_ok=True)
    socket = _socket_path(home)
    epoch = secrets.token_hex(6)
    address = protocol.Address(
        protocol.VERSION, os.getpid(), epoch, str(socket), RELEASE, is_service
    )
    server, published = Daemon(home, address, options), encode_record(address)
    is_told_to_stop = False

    def stop(*_: object) -> None:
        nonlocal is_told_to_stop
        is_told_to_stop = True
        server.stop()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, stop)
    with contextlib.suppress(OSError):
        home.traces.mkdir(mode=0o700)
    log.info("Started release %s with pid %d, listening at %s", RELEASE, address.pid, socket)
    _publish(home, published)  # Last, since whoever sees it takes the start for done.
    try:
        server.run(keep_home)
    except Exception as error:
        log.exception("Crashed")
        if not is_told_to_stop:  # Else the service manager would undo the stop.
            raise Crashed(f"The daemon crashed ({error!r}): see {home.log}.") from error
    finally:
        # In a home that was made anew, these belong to another daemon.
        if owns_home():
            with contextlib.suppress(OSError):
                home.address.unlink(missing_ok=True)
                socket.unlink(missing_ok=True)
            _keep_spare(home)
    log.info("Stopped")


def _publish(home: Home, address: bytes) -> None:
    """A model that is installed can answer on a full disk, so the daemon must start on one."""
    try:
        _keep_spare(home)
        keep_file(home.address, address, is_durable=False)
    except OSError:
        home.spare.unlink(missing_ok=True)
        keep_file(home.address, address, is_durable=False)


def _keep_spare(home: Home) -> None:
    with contextlib.suppress(OSError):
        if not home.spare.exists() or home.spare.stat().st_size < SPARE:
            # In place, since less than all of it helps too. Random, since some disks compress.
            home.spare.write_bytes(os.urandom(SPARE))


def _sole_lock(home: Home) -> BinaryIO:
    """Taken before the bind, since a second bind would steal the socket's path."""
    deadline = time.monotonic() + LOCK_WAIT_S
    # The holder may be a client that only looks, or a daemon that is starting or stopping.
    while not (lock := try_lock(home.lock)):
        other = protocol.find_daemon(home)
        time.sleep(0.05)
        if (other and other == protocol.find_daemon(home)) or time.monotonic() > deadline:
            if not other:
                raise DaemonError(f"Another command holds {home.lock}: try again when it is done.")
            raise DaemonError(
                f"deltafind is already running (pid {other.pid}): `deltafind stop` ends it."
            )
    return lock


def _socket_path(home: Home) -> Path:
    path = home.run / "daemon.sock"
    if len(os.fsencode(path)) <= LONGEST_SOCKET_PATH:
        return path
    folder = Path(f"/tmp/deltafin-{os.geteuid()}")
    if folder.is_symlink():
        raise DaemonError(f"{folder} is a link, which another user may have made: remove it.")
    return private_folder(folder) / f"{xxhash.xxh3_64_hexdigest(os.fsencode(home.root))}.sock"
