"""The commands that change or check the store."""

from typing import Annotated

import typer

from deltafin.cli.shell import Json

app = typer.Typer()


@app.command()
def setup(
    model: Annotated[str, typer.Argument(help="An alias, hub repo or folder.")],
    full: Annotated[bool, typer.Option("--full", help="Fetch everything.")] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Fetch the spine, and experts when they are needed.")
    ] = False,
    layers: Annotated[
        str | None, typer.Option(metavar="A-B", help="Fetch only these layers' experts.")
    ] = None,
    rate_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most to fetch in a second.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it takes.")] = False,
    json: Json = False,
) -> None:
    """Install a model, whole if it fits, and make it the default. Run it again to resume."""
    from deltafin.cli import store

    store.set_up(model, full, stream, layers, rate_limit, dry_run, json)


@app.command()
def verify(
    model: Annotated[str | None, typer.Argument(help="By default, every model.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Fetch what is damaged.")] = False,
) -> None:
    """Read and check all that is stored."""
    from deltafin.cli import store

    store.verify(model, repair)


@app.command()
def remove(
    model: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete what was downloaded of a model. A folder is only forgotten."""
    from deltafin.cli import store

    store.remove(model, yes)
