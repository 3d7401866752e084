"""The commands that show how things stand."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json

app = typer.Typer()


@app.command()
def status(
    json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it anew every second.")] = False,
) -> None:
    """Show the daemon, the drives, and what is where of each model."""
    from deltafin.cli.actions.status import show_status

    show_status(json, with_models=True, watch=watch)


@app.command()
def doctor(
    checks: Annotated[
        list[str] | None, typer.Argument(metavar="[CHECK]...", help="By default, all.")
    ] = None,
    json: Json = False,
) -> None:
    """Check that this machine can run Deltafin, and say how to mend what fails."""
    from deltafin.cli.actions.doctor import run_doctor

    run_doctor(checks or [], json)
