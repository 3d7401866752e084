"""The `deltafind` command."""

import enum
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deltafin.cli.commands import keys
from deltafin.cli.shell.arguments import Json, Memory, announced_settings, new_app, option, switch
from deltafin.cli.shell.output import explaining, say, warn

if TYPE_CHECKING:
    from deltafin.daemon.protocol import Address
    from deltafin.daemon.settings import Settings

app = new_app("Holds the weights of Deltafin's models, and serves them to its clients.")
app.add_typer(keys.app)


class Manager(enum.StrEnum):
    LAUNCHD = "launchd"
    SYSTEMD = "systemd"


@app.command()
def start(
    memory: Memory = None,
    listen: Annotated[
        str | None, option("tcp://*:PORT|off", "Serve installed models to allowed hosts.")
    ] = None,
    detach: Annotated[bool, switch("--detach", "Run in the background.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
    exit_after: Annotated[float | None, typer.Option(hidden=True)] = None,
    service_log: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start the daemon, in the foreground unless detached."""
    if service_log:
        from deltafin.daemon.process import run_service

        os._exit(run_service(service_log))

    from deltafin.daemon.protocol import find_daemon

    settings = announced_settings(memory=memory, listen=listen)
    # `setup` leaves a daemon behind, and that one can be told to listen.
    if detach or (listen and not quiet and find_daemon(settings.home)):
        _start_detached(settings, tells_listen=bool(listen or settings.listen))
    else:
        _run_here(settings, exit_after, quiet)


def _run_here(settings: "Settings", exit_after: float | None, quiet: bool) -> None:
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


def _start_detached(settings: "Settings", tells_listen: bool) -> None:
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


def _listen(settings: "Settings", address: "Address") -> None:
    """Tells a running daemon, so that one which was there before listens too."""
    from deltafin.client.control.link import PATIENCE_S, DaemonLink
    from deltafin.daemon.peers.keys import invitation
    from deltafin.daemon.protocol import Listen, Report
    from deltafin.daemon.settings import config_settings

    with DaemonLink(settings.home, address) as link:
        link.send(Listen(settings.listen))
        report = link.receive(PATIENCE_S)
    assert isinstance(report, Report)
    listener = report.listener
    say(invitation(listener.address, listener.key) if listener else "It serves no other host.")
    if address.is_service and settings.listen != config_settings(settings.home).listen:
        warn(f"When the service starts again, it follows `listen` in {settings.home.config}.")


def _defaults(settings: "Settings") -> dict[str, Any]:
    """What the variables ask for all clients. Those read config.toml by themselves."""
    from deltafin.daemon.settings import config_settings

    asked, written = vars(settings), vars(config_settings(settings.home))
    names = [name for name in ("prefetch", "trace", "trace_path") if asked[name] != written[name]]
    if "trace" in names and settings.trace_path:
        names.append("trace_path")
    return {name: asked[name] for name in names}


@app.command()
def stop() -> None:
    """Stop the daemon. What it has downloaded stays."""
    from deltafin.client.control.launch import stop_daemon
    from deltafin.daemon.settings import find_home

    pid = stop_daemon(find_home())
    say(f"deltafind (pid {pid}) has stopped." if pid else "deltafind is not running.")


@app.command()
def status(json: Json = False) -> None:
    """Show whether the daemon runs, and what it holds."""
    from deltafin.cli.actions.status import show_status

    show_status(json, with_models=False)


@app.command()
def install(
    show: Annotated[
        Manager | None, typer.Option("--print", help="Only print the file, on any system.")
    ] = None,
    serve: Annotated[
        bool, switch("--serve", "Also run `deltafin serve`, with config.toml's settings.")
    ] = False,
) -> None:
    """Run the daemon as a service, which starts at login and again after a crash."""
    from deltafin.cli.actions.install import print_file, run_install

    print_file(show, serve) if show else run_install(serve)


@app.command()
def uninstall() -> None:
    """Stop and remove the daemon's service and the server's. Models and settings stay."""
    from deltafin.cli.actions.install import run_uninstall

    run_uninstall()


def main() -> None:
    explaining(lambda: app(prog_name="deltafind"))


if __name__ == "__main__":
    main()
