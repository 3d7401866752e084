"""`deltafin batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, option
from deltafin.cli.shell.flags import OPTIONS, SETTINGS, given, with_flags
from deltafin.cli.shell.pooling import pooled


@with_flags(SETTINGS | OPTIONS, without=("profile",))
@pooled
def batch(
    source: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="A JSON request on each line.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets a result for each.")],
    parallel: Annotated[int, option("N", "The most requests that share a pass.", min=1)] = 8,
    json: Json = False,
    **flags: Any,
) -> None:
    """Answer a file of requests in shared passes. Run it again to go on where it stopped."""
    from deltafin.cli.actions.batch import run_batch

    run_batch(source, target, parallel, given(flags, OPTIONS), given(flags, SETTINGS), json)
