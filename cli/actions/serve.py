"""`deltafin serve`: here, detached or as a service, and its addresses."""

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from deltafin.cli.shell.exposure import others_can_read
from deltafin.cli.shell.output import Log, say, warn
from deltafin.cli.shell.pooling import pooled
from deltafin.client.control import server_launch
from deltafin.client.control.background import flags_as_environment, take_log
from deltafin.client.control.lan import AddressAbsent, is_loopback, reachable
from deltafin.client.control.server_records import (
    Mode,
    Serving,
    background_server,
    find_servers,
    registered,
)
from deltafin.client.control.service import installed_service
from deltafin.client.control.service_files import SERVER
from deltafin.daemon.setting_parsers import size_or_off
from deltafin.daemon.settings import find_home, launch_variables, load_settings, setting_variables
from deltafin.tiers.errors import DaemonError, DeltafinError, InputError
from deltafin.tiers.home import Home
from deltafin.tiers.system.locks import try_lock

LOCK_WAIT_S = 10.0


@dataclasses.dataclass(frozen=True)
class LimitFlags:
    """The server's flags that are not settings, with the command's defaults."""

    parallel: int = 8
    queue: int = 64
    parked_memory: str = "auto"
    think_budget: int | None = None

    def arguments(self) -> list[str]:
        changed = {name: v for name, v in vars(self).items() if v != getattr(LimitFlags, name)}
        return [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]


def run_here(own: LimitFlags, flags: Mapping[str, Any]) -> None:
    pooled(lambda **flags: _serve("foreground", own, flags))(**flags)


def run_detached(own: LimitFlags, flags: Mapping[str, Any]) -> None:
    """In the process that `detach` starts."""
    take_log(find_home().server_log)
    _serve_alone("detached", own, flags)


def run_as_service(log: Path, own: LimitFlags, flags: Mapping[str, Any]) -> None:
    """It exits with 0 unless another try may help, since launchd never gives up."""
    os.umask(0o077)
    with contextlib.suppress(OSError):
        take_log(log)
    try:
        if not (root := find_home().root).is_dir():
            # Making it would fill the mount point of a drive that is unplugged.
            raise DaemonError(
                f"The home folder {root} is absent: plug in its drive, "
                "or run `deltafind uninstall`."
            )
        _serve_alone("service", own, flags)
    except AddressAbsent:
        raise
    except DeltafinError as error:
        say(f"error: {error}")


def detach(own: LimitFlags, flags: Mapping[str, Any]) -> None:
    if launch_variables():
        raise InputError(
            "A pool ends with mlx.launch, so its server cannot detach: leave out --detach, "
            "and run mlx.launch under nohup or tmux."
        )
    # Here too, so that a wrong value is blamed on its flag, and not on the child's variable.
    home = load_settings(**flags).home
    _parked_memory(own.parked_memory)
    has_flags = bool(own.arguments()) or any(value is not None for value in flags.values())
    service = installed_service(home, SERVER)
    if background_server(home):
        record, is_new = server_launch.await_server(home), False
    elif service and not has_flags and not setting_variables():
        record, is_new = server_launch.start_server_service(service, say), True
    else:
        environment = flags_as_environment(home, flags)
        record, is_new = server_launch.detach_server(home, own.arguments(), environment, say)

    is_service = record.mode == "service"
    how = "as a service" if is_service else "in the background"
    log = service.log if service and is_service else home.server_log
    already = "" if is_new else "already "
    say(f"The server is {already}running {how} (pid {record.pid}), and logs to {log}.")
    if has_flags and not is_new:
        warn("It keeps the options that it started with: run `deltafin serve --stop` first.")
    if service and is_new and not is_service:
        warn("This is not the service's server, since that takes no flags or variables.")
    assert record.serving
    announce(home, record.serving)
    again = "" if is_new else " Changed settings count from its next start."
    say(f"`deltafin serve --stop` stops it.{again}")


def stop() -> None:
    home = find_home()
    pid = server_launch.stop_server(home)
    say(f"The server (pid {pid}) has stopped." if pid else "No server runs in the background.")
    if pid and installed_service(home, SERVER):
        say("Its service starts it again at the next login, or with `deltafin serve --detach`.")
    for other in find_servers(home):
        if other.mode == "foreground":
            say(f"A server runs in the foreground (pid {other.pid}): Ctrl-C there stops it.")


def announce(home: Home, serving: Serving, tell: Callable[[str], None] = say) -> None:
    urls, addresses = serving.urls(), reachable(serving.host)
    guard = "with the API key" if serving.has_key else "to this machine only"
    tell(f"Serving {serving.model} at {urls[0]}/v1, {guard}.")
    is_exposed = others_can_read(2)
    pages = [f"{url}/" if is_exposed else f"{url}/#token={serving.token}" for url in urls]
    tell(f"Open the page at {pages[0]}")
    for page in pages[1:]:
        tell(f"              or {page}")
    if is_exposed:
        tell(f"Other users can read this output, so look for the page's token in {home.keys}.")
    if addresses != [serving.host] and is_loopback(addresses[0]):
        remedy = "use --host 0.0.0.0" if ":" in serving.host else "connect it"
        tell(f"This machine has no LAN address for {serving.host}: for other devices, {remedy}.")


def _serve_alone(mode: Mode, own: LimitFlags, flags: Mapping[str, Any]) -> None:
    home = find_home()
    home.prepare()
    # The holder has no record for a moment, as it starts and as it stops.
    deadline = time.monotonic() + LOCK_WAIT_S
    while not (lock := try_lock(home.server_lock)):
        if time.monotonic() > deadline:
            raise DaemonError(f"Another server holds {home.server_lock}: end it, and try again.")
        if background_server(home):
            if mode == "service":  # A second `--detach` tells that itself.
                say("Another server runs in the background, so this one leaves.")
            return
        time.sleep(server_launch.LOOK_EVERY_S)
    with lock:
        _serve(mode, own, flags)


def _serve(mode: Mode, own: LimitFlags, flags: Mapping[str, Any]) -> None:
    from deltafin.cli.shell.interrupts import exit_on_interrupt
    from deltafin.cli.shell.progress import Terminal

    Log.may_stall = False  # Or a reader that stops reading would stop every answer.
    terminal = Terminal(estimates=True)
    parked_memory = _parked_memory(own.parked_memory)
    settings = load_settings(**flags)
    with registered(settings.home, mode) as publish:
        with exit_on_interrupt(terminal.end_progress, at_once=True), terminal:
            from deltafin.client.server.lifecycle import Server
            from deltafin.client.server.limits import Limits

            limits = Limits(own.parallel, own.queue, parked_memory, think_budget=own.think_budget)
            server = Server(settings, settings.host, settings.port, limits, terminal)
        # As an exception, so that the unfinished work is saved on the way out.
        signal.signal(signal.SIGTERM, _leave)
        with terminal, server:
            bound, has_key = urlsplit(server.url), settings.api_key is not None
            assert bound.hostname and bound.port
            name = server.default_name
            serving = Serving(name, bound.hostname, bound.port, has_key, server.token)
            publish(serving)
            if mode == "foreground":  # The others' logs get no token, since people share logs.
                announce(settings.home, serving, terminal.inform)
            server.answer()


def _parked_memory(text: str) -> int | None:
    try:
        return size_or_off(text)
    except InputError as error:
        raise InputError(f"--parked-memory: {error}") from None


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second must not break off the saving.
    raise SystemExit(0)
