"""Runs the trials of `bench --tune`, each in a new process on a new daemon, within a time."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import msgspec

from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from deltafin.client.diagnostics.bench import find_holding
from deltafin.client.diagnostics.trial import Changes, Trial
from deltafin.client.diagnostics.tuning import DaemonInUse, OutOfTime, Tuning, tune
from deltafin.client.observer import Observer
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.settings import Settings, environment_with
from deltafin.tiers.errors import DeltafinError, InputError
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import is_repo, short_name

TRIAL = (sys.executable, "-P", "-m", "deltafin.client.diagnostics.trial")


def spelled(changes: Changes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in changes.items())


def run_tuning(
    settings: Settings,
    flags: Changes,
    tokens: int | None,
    minutes: float,
    observer: Observer,
    command: Sequence[str] = TRIAL,
) -> Tuning:
    """`flags` are the settings that were given on the command line, which stay as they are."""
    home, origin = settings.home, settings.origin()
    holding = find_holding(home, origin)
    if is_repo(origin.name) and (not holding or holding.bytes_missing):
        name = short_name(origin.name)
        raise InputError(
            f"Not all of {name} is local, so tuning would time the network: "
            f"run `deltafin setup {name} --full` first."
        )
    for warning in settings.warnings:
        observer.warn(warning)
    deadline = time.monotonic() + 60 * minutes

    def run(changes: Changes, count: int) -> Trial:
        if (left := deadline - time.monotonic()) <= 0:
            raise OutOfTime
        _require_unused(home)
        observer.inform(f"Trying {spelled(changes) or 'the settings as they are'}.")
        # Every trial starts with an empty cache, and the daemon takes its size from the trial.
        stop_daemon(home)
        start_daemon(home, None, on_demand=True, by_service=False)
        return _run_child([*command, str(count)], environment_with(home, flags | changes), left)

    with _taking_over(home):
        try:
            start = run({}, tokens or 0)
        except OutOfTime:
            raise InputError(
                f"One trial takes more than {minutes:g} minutes here: give more --minutes."
            ) from None
        for warning in start.warnings:
            observer.warn(warning)
        return tune(start, lambda changes: run(changes, start.tokens), flags)


def _is_in_use(home: Home) -> bool:
    if not (report := ask_daemon(home)):
        return False
    peers = report.listener.clients if report.listener else []
    is_read = any(peer.models or peer.under_way for peer in peers)
    return bool(report.connected or report.jobs or is_read)


def _require_unused(home: Home) -> None:
    if _is_in_use(home):
        raise DaemonInUse(
            "Tuning restarts the daemon, which is in use: end the other chats and jobs first."
        )


@contextlib.contextmanager
def _taking_over(home: Home) -> Iterator[None]:
    _require_unused(home)
    before = find_daemon(home)
    try:
        yield
    finally:
        if not _is_in_use(home):
            stop_daemon(home)  # Or it would keep the last trial's size.
            if before and before.is_service:
                start_daemon(home, None, on_demand=True)


def _run_child(command: list[str], environment: dict[str, str], seconds: float) -> Trial:
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise OutOfTime from None
    if done.returncode < 0:
        raise DeltafinError(f"The trial crashed ({signal.strsignal(-done.returncode)}).")
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise DeltafinError(said[-1] if said else f"The trial ended with {done.returncode}.")
    return msgspec.json.decode(done.stdout, type=Trial)
