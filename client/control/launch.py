"""Starts, asks and stops the daemon of a home."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

from deltafin.client.control.service import Service, installed_service
from deltafin.client.observer import log
from deltafin.daemon.protocol import Address, Report, Status, find_daemon, read_address
from deltafin.daemon.settings import daemon_environment
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.locks import is_locked

# -P keeps the working folder out of the import path.
DELTAFIND = (sys.executable, "-P", "-m", "deltafin.cli.deltafind")
# The same program as it is installed, which starts sooner.
_INSTALLED = (sys.executable, "-P", "-c", "from deltafin.cli.entry import deltafind; deltafind()")
START_S = 60.0
SERVICE_START_S = 30.0
STOP_S = 10.0
REPORT_S = 10.0
IDLE_EXIT_S = 600


def start_daemon(
    home: Home,
    memory: int | None,
    on_demand: bool,
    warn: Callable[[str], None] = log.warning,
    flags: Sequence[str] = (),
    by_service: bool = True,
) -> tuple[Address, bool]:
    """The running daemon, and whether this call started it: through the service, if installed."""
    if address := find_daemon(home):
        return address, False
    home.prepare()
    if by_service and (service := installed_service(home)):
        try:
            return start_service(service), True
        except DaemonError as error:
            warn(f"{error} Meanwhile a daemon runs without the service.")
    return _start_directly(home, memory, on_demand, flags)


def start_service(service: Service) -> Address:
    home = service.home
    for _ in range(2):  # Once more, since the manager may have found one that was stopping.
        stale, logged = _stale_address(home), service.log_size()
        pid = service.start()
        deadline = time.monotonic() + SERVICE_START_S
        while True:
            is_over = not may_live(pid) or time.monotonic() > deadline
            if (address := find_daemon(home)) and address != stale:
                return address
            if is_over:
                break
            time.sleep(0.01)
        if why := service.last_error(after=logged):
            raise DaemonError(f"The service could not start: {why}")
        if may_live(pid):
            break
    raise DaemonError(f"The service did not start: see {service.log}, or run `deltafin doctor`.")


def may_live(pid: int | None) -> bool:
    """None is a process whose id is not known."""
    import psutil

    return pid is None or (pid > 0 and psutil.pid_exists(pid))


def _stale_address(home: Home) -> Address | None:
    """A killed daemon's address looks good again once the new one has the lock."""
    return None if is_locked(home.lock) else read_address(home)


def _start_directly(
    home: Home, memory: int | None, on_demand: bool, flags: Sequence[str]
) -> tuple[Address, bool]:
    command = [*_INSTALLED, "start", "--quiet", "--memory", str(memory or "auto"), *flags]
    command += ["--exit-after", str(IDLE_EXIT_S)] if on_demand else []
    for _ in range(2):  # Once more, since it may have lost to a daemon that was stopping.
        stale = _stale_address(home)
        child = _spawn(command, home)
        assert child.stderr
        # A pipe, since the reason may be a full disk. The daemon's later writes go nowhere.
        with child.stderr as errors:
            deadline = time.monotonic() + START_S
            while child.returncode is None and find_daemon(home) in (None, stale):
                if time.monotonic() > deadline:
                    child.kill()
                    raise DaemonError(f"The daemon did not start in time: see {home.log}.")
                time.sleep(0.01)
            if (address := find_daemon(home)) and address != stale:
                if address.pid != child.pid:
                    child.kill()  # It lost the race, and must not take over from the winner later.
                return address, address.pid == child.pid
            os.set_blocking(errors.fileno(), False)
            lines = (errors.read() or b"").decode(errors="replace").strip().splitlines()
    why = lines[-1].removeprefix("error: ") if lines else f"see {home.log}."
    raise DaemonError(f"The daemon could not start: {why}")


def _spawn(command: list[str], home: Home) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env=daemon_environment(home),
        start_new_session=True,  # Out of reach of this terminal's Ctrl-C.
    )
    threading.Thread(target=child.wait, name="deltafin-reaper", daemon=True).start()
    return child


def other_setting(asked: int | None, running: int | None) -> str | None:
    """What to say when the running daemon has another size than was asked for."""
    if asked is None or asked == running:
        return None
    has = f"--memory {format_size(running)}" if running else "automatic memory"
    return (
        f"The running daemon has {has}, which holds in place of {format_size(asked)}: "
        "run `deltafind stop` first to change it."
    )


def ask_daemon(home: Home, patience_s: float = REPORT_S) -> Report | None:
    """None if no daemon runs."""
    address = find_daemon(home)
    if address is None:
        return None
    # Only now, since without a daemon ZeroMQ is not needed.
    from deltafin.client.control.link import DaemonLink, DaemonLost

    with contextlib.suppress(DaemonLost), DaemonLink(home, address) as link:
        link.send(Status())
        report = link.receive(patience_s)
        assert isinstance(report, Report)
        return report
    return None


def stop_daemon(home: Home) -> int | None:
    """The pid of the daemon that was stopped. Signals reach one of any version, or a hung one."""
    address = find_daemon(home)
    has_ended = address is None or _ends(home, address, signal.SIGTERM, signal.SIGCONT)
    # Only a clean exit takes its address along. After any other, the service would start again.
    is_clean = address is not None and has_ended and read_address(home) != address
    if not is_clean and (service := installed_service(home)):
        with contextlib.suppress(DaemonError):  # A manager that is not there restarts nothing.
            service.halt()
    if address and not has_ended and not _ends(home, address, signal.SIGKILL):
        raise DaemonError(f"The daemon (pid {address.pid}) does not stop: a drive may be hanging.")
    return address.pid if address else None


def _ends(home: Home, address: Address, *signals: int) -> bool:
    return ends("daemon", address.pid, lambda: find_daemon(home) == address, STOP_S, *signals)


def ends(what: str, pid: int, is_listed: Callable[[], bool], wait_s: float, *signals: int) -> bool:
    """Whether the signals end a process in time. `is_listed` says if it still holds its lock."""
    import psutil  # Slow to import, and `status` does not need it.

    try:
        process = psutil.Process(pid)
        for number in signals:
            process.send_signal(number)
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline:
            # Not just its lock: the next daemon's plan counts on its memory being free.
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
                return True
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        if not is_listed():
            return True
        raise DaemonError(f"The {what} runs in another container: stop it there.") from None
    except psutil.AccessDenied:
        raise DaemonError(f"The {what} (pid {pid}) is not yours to stop.") from None
    return False
