"""The `deltafind` command."""

import os
from typing import Annotated

import typer

from deltafin.cli.shell import Json, Memory, announced_settings, new_app, run, say

app = new_app("Holds the weights of Deltafin's models, and serves them to its clients.")


@app.command()
def start(
    memory: Memory = None,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
    exit_after: Annotated[float | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start the daemon, in the foreground unless detached."""
    settings = announced_settings(memory=memory)
    if not detach:
        from deltafin.daemon.process import run_daemon
        from deltafin.daemon.server import Options

        run_daemon(settings.home, Options(settings.memory, exit_after), echo=not quiet)
        # A normal exit would wait for downloads that hang. What they write is atomic.
        os._exit(0)

    from deltafin.client.control import ask_daemon, other_setting, start_daemon

    address, is_new = start_daemon(settings.home, settings.memory, on_demand=False)
    if is_new:
        say(f"deltafind is running (pid {address.pid}), and logs to {settings.home.log}.")
        return
    say(f"deltafind is already running (pid {address.pid}).")
    report = ask_daemon(settings.home)
    if report and (warning := other_setting(settings.memory, report.memory_setting)):
        say(f"warning: {warning}")


@app.command()
def stop() -> None:
    """Stop the daemon. What it has downloaded stays."""
    from deltafin.client.control import stop_daemon
    from deltafin.daemon.settings import find_home

    pid = stop_daemon(find_home())
    say(f"deltafind (pid {pid}) has stopped." if pid else "deltafind is not running.")


@app.command()
def status(json: Json = False) -> None:
    """Show whether the daemon runs, and what it holds."""
    from deltafin.cli.status import show_status

    show_status(json, with_models=False)


def main() -> None:
    run(app, "deltafind")


if __name__ == "__main__":
    main()
