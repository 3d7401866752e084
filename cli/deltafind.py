"""The `deltafind` command."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from deltafin.cli.commands import keys
from deltafin.cli.shell.arguments import Json, Memory, new_app, option, switch
from deltafin.cli.shell.output import explaining, say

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

    from deltafin.cli.actions.start import run_start

    run_start(memory, listen, detach, quiet, exit_after)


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
