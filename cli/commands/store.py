"""The commands that change or check the store."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json

app = typer.Typer()
drives = typer.Typer(help="Spread the models over several drives.", no_args_is_help=True)
app.add_typer(drives, name="drives")

DrivePath = Annotated[str, typer.Argument(help="A volume, or a folder on it.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]


@app.command()
def setup(
    model: Annotated[str, typer.Argument(help="An alias, hub repo or folder.")],
    full: Annotated[bool, typer.Option("--full", help="Fetch everything.")] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Fetch the spine, and experts when they are needed.")
    ] = False,
    drive: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also use this drive. May be repeated.")
    ] = None,
    cap: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that a streaming install stores.")
    ] = None,
    layers: Annotated[
        str | None, typer.Option(metavar="A-B", help="Fetch only these layers' experts.")
    ] = None,
    rate_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most to fetch in a second.")
    ] = None,
    spine: Annotated[
        str | None,
        typer.Option(metavar="int8|original", help="Build the lossy int8 spine, or delete it."),
    ] = None,
    share: Annotated[
        str | None, typer.Option(metavar="I/N", help="Install only what host I of N needs.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete what is stored outside that share.")
    ] = False,
    yes: Yes = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it takes.")] = False,
    json: Json = False,
) -> None:
    """Install a model, whole if it fits, and make it the default. Run it again to resume."""
    from deltafin.cli.actions.setup import SetupOptions, set_up

    options = SetupOptions(
        full, stream, drive or [], cap, layers, rate_limit, dry_run, spine, share, prune, yes
    )
    set_up(model, options, json)


@app.command("import")
def import_(
    path: Annotated[
        str | None,
        typer.Argument(
            help="A checkpoint, a snapshot in the hub's cache, or upstream Deltafin's folder. "
            "By default, DELTAFIN_ROOT."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="The alias or repo that it is a copy of.")
    ] = None,
    convert: Annotated[
        bool, typer.Option("--convert", help="Replace legacy .npz experts with raw files.")
    ] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Stop reading a folder that was imported.")
    ] = False,
) -> None:
    """Use weights that you already have, in place, and make them the default model."""
    from deltafin.cli.actions import store

    store.import_folder(path, model, convert, forget)


@app.command()
def verify(
    model: Annotated[str | None, typer.Argument(help="By default, every model.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Fetch what is damaged.")] = False,
    refetch: Annotated[
        bool, typer.Option("--refetch", help="Also download what no hash covers, to compare it.")
    ] = False,
) -> None:
    """Read and check all that is stored."""
    from deltafin.cli.actions import store

    store.verify(model, repair or refetch, refetch)


@app.command()
def remove(
    model: str,
    yes: Yes = False,
) -> None:
    """Delete what was downloaded of a model. A folder is only forgotten."""
    from deltafin.cli.actions import store

    store.remove(model, yes)


@drives.command("list")
def list_drives(json: Json = False) -> None:
    """Show each drive's state, speed and contents."""
    from deltafin.cli.actions.drives import show

    show(json)


@drives.command("add")
def add_drive(path: DrivePath) -> None:
    """Measure a drive, and move its share of every model to it. Run it again to resume."""
    from deltafin.cli.actions.drives import change

    change("add", path)


@drives.command("remove")
def remove_drive(
    path: DrivePath,
    forget: Annotated[
        bool, typer.Option("--forget", help="Move nothing, as for a drive that is lost.")
    ] = False,
) -> None:
    """Move all that a drive holds to the others, and stop using it. Run it again to resume."""
    from deltafin.cli.actions.drives import change

    change("forget" if forget else "remove", path)


@drives.command()
def rebalance() -> None:
    """Place the units anew by the drives' speed and room, and by today's heat."""
    from deltafin.cli.actions.drives import change

    change("rebalance", None)
