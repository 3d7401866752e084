"""`deltafin drives`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json, switch

app = typer.Typer(help="Spread the models over several drives.", no_args_is_help=True)

DrivePath = Annotated[str, typer.Argument(help="A volume, or a folder on it.")]


@app.command("list")
def list_drives(json: Json = False) -> None:
    """Show each drive's state, speed and contents."""
    from deltafin.cli.actions.drives import show

    show(json)


@app.command("add")
def add_drive(path: DrivePath) -> None:
    """Measure a drive, and move its share of every model to it. Run it again to resume."""
    from deltafin.cli.actions.drives import change

    change("add", path)


@app.command("remove")
def remove_drive(
    path: DrivePath,
    forget: Annotated[
        bool, switch("--forget", "Move nothing, as for a drive that is lost.")
    ] = False,
) -> None:
    """Move all that a drive holds to the others, and stop using it. Run it again to resume."""
    from deltafin.cli.actions.drives import change

    change("forget" if forget else "remove", path)


@app.command()
def rebalance() -> None:
    """Place the units anew by the drives' speed and room, and by today's heat."""
    from deltafin.cli.actions.drives import change

    change("rebalance", None)
