"""`deltafind start`: runs the daemon in this process, or in the background."""

import os
from typing import Any

from deltafin.cli.shell.output import say, warn
from deltafin.daemon.protocol import Address, Listen, Report, find_daemon
from deltafin.daemon.settings import Settings, config_settings, load_settings


def run_start(
    memory: str | None, listen: str | None, detach: bool, quiet: bool, exit_after: float | None
) -> None:
    settings = load_settings(memory=memory, listen=listen)
    for warning in settings.warnings:
        warn(warning)
    # `setup` leaves a daemon behind, and that one can be told to listen.
    if detach or (listen and not quiet and find_daemon(settings.home)):
        _start_detached(settings, tells_listen=bool(listen or settings.listen))
    else:
        _run_here(settings, exit_after, quiet)


def _run_here(settings: Settings, exit_after: float | None, quiet: bool) -> None:
    from deltafin.daemon.clients.handlers import DaemonDefaults
    from deltafin.daemon.loop import DaemonOptions
    from deltafin.daemon.process import run_daemon

    defaults = _defaults(settings)
    if defaults.get("trace") == "off" or defaults.get("prefetch"):
        warn(
            "The daemon's variables can only turn traces on and prefetch off: clients "
            f"still follow {settings.home.config}."
        )
    options = DaemonOptions(
        settings.memory, exit_after, defaults=DaemonDefaults(**defaults), listen=settings.listen
    )
    run_daemon(settings.home, options, echo=not quiet)
    # A normal exit would wait for downloads that hang. What they write is atomic.
    os._exit(0)


def _start_detached(settings: Settings, tells_listen: bool) -> None:
    from deltafin.client.control.launch import ask_daemon, other_setting, start_daemon

    if defaults := _defaults(settings):
        warn(
            f"A detached daemon ignores the variables for {', '.join(defaults)}: "
            f"give them to the clients, or use {settings.home.config}."
        )
    flags = ("--listen", settings.listen or "off") if tells_listen else ()
    address, is_new = start_daemon(
        settings.home, settings.memory, on_demand=False, warn=warn, flags=flags
    )
    if is_new:
        how = " as a service" * address.is_service
        say(f"deltafind is running{how} (pid {address.pid}), and logs to {settings.home.log}.")
    else:
        say(f"deltafind is already running (pid {address.pid}).")
    report = ask_daemon(settings.home)
    if report and (warning := other_setting(settings.memory, report.memory_setting)):
        lasting = f" The service takes its size from {settings.home.config}."
        warn(warning + lasting * address.is_service)
    if tells_listen:
        _listen(settings, address)


def _listen(settings: Settings, address: Address) -> None:
    """Tells a running daemon, so that one which was there before listens too."""
    from deltafin.client.control.link import PATIENCE_S, DaemonLink
    from deltafin.daemon.peers.keys import invitation

    with DaemonLink(settings.home, address) as link:
        link.send(Listen(settings.listen))
        report = link.receive(PATIENCE_S)
    assert isinstance(report, Report)
    listener = report.listener
    say(invitation(listener.address, listener.key) if listener else "It serves no other host.")
    if address.is_service and settings.listen != config_settings(settings.home).listen:
        warn(f"When the service starts again, it follows `listen` in {settings.home.config}.")


def _defaults(settings: Settings) -> dict[str, Any]:
    """What the variables ask for all clients. Those read config.toml by themselves."""
    asked, written = vars(settings), vars(config_settings(settings.home))
    names = [name for name in ("prefetch", "trace", "trace_path") if asked[name] != written[name]]
    if "trace" in names and settings.trace_path:
        names.append("trace_path")
    return {name: asked[name] for name in names}
