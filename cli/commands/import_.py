"""`deltafin import`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import option, switch
from deltafin.cli.shell.completion import repo_names


def import_(
    path: Annotated[
        str | None,
        typer.Argument(
            help="A checkpoint, a snapshot in the hub's cache, or upstream Deltafin's folder. "
            "By default, DELTAFIN_ROOT."
        ),
    ] = None,
    model: Annotated[
        str | None,
        option("M", "The alias or repo that it is a copy of.", autocompletion=repo_names),
    ] = None,
    convert: Annotated[
        bool, switch("--convert", "Replace legacy .npz experts with raw files.")
    ] = False,
    forget: Annotated[bool, switch("--forget", "Stop reading a folder that was imported.")] = False,
) -> None:
    """Use weights that you already have, in place, and make them the default model."""
    from deltafin.cli.actions.import_ import import_folder

    import_folder(path, model, convert, forget)
