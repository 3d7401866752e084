"""`deltafin setup`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json, Yes, option, switch
from deltafin.cli.shell.completion import model_names


def setup(
    model: Annotated[
        str, typer.Argument(help="An alias, hub repo or folder.", autocompletion=model_names)
    ],
    full: Annotated[bool, switch("--full", "Fetch everything.")] = False,
    stream: Annotated[
        bool, switch("--stream", "Fetch the spine, and experts when they are needed.")
    ] = False,
    drive: Annotated[
        list[str] | None, option("PATH", "Also use this drive. May be repeated.")
    ] = None,
    cap: Annotated[str | None, option("SIZE", "The most that a streaming install stores.")] = None,
    layers: Annotated[str | None, option("A-B", "Fetch only these layers' experts.")] = None,
    rate_limit: Annotated[str | None, option("SIZE", "The most to fetch in a second.")] = None,
    spine: Annotated[
        str | None, option("int8|original", "Build the lossy int8 spine, or delete it.")
    ] = None,
    share: Annotated[str | None, option("I/N", "Install only what host I of N needs.")] = None,
    prune: Annotated[bool, switch("--prune", "Delete what is stored outside that share.")] = False,
    pack: Annotated[bool, switch("--pack", "Pack what is installed, with no download.")] = False,
    images: Annotated[bool, switch("--images", "Fetch the vision tower ahead of time.")] = False,
    yes: Yes = False,
    dry_run: Annotated[bool, switch("--dry-run", "Only say what it takes.")] = False,
    json: Json = False,
) -> None:
    """Install a model, whole if it fits, and make it the default. Run it again to resume."""
    from deltafin.cli.actions.setup import SetupOptions, set_up

    options = SetupOptions(
        full,
        stream,
        drive or [],
        cap,
        layers,
        rate_limit,
        dry_run,
        spine,
        share,
        prune,
        yes,
        pack,
        images,
    )
    set_up(model, options, json)
