"""The commands that show how things stand."""

import typer

from deltafin.cli.shell import Json

app = typer.Typer()


@app.command()
def status(json: Json = False) -> None:
    """Show the daemon, and what is held of each model."""
    from deltafin.cli.status import show_status

    show_status(json, with_models=True)
