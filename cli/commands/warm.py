"""`deltafin warm`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json, ModelName


def warm(
    plan: Annotated[
        bool, typer.Option("--plan", help="Only say what would be fetched. This is the default.")
    ] = False,
    fetch: Annotated[
        bool, typer.Option("--fetch", help="Fetch them, the best first. Run it again to resume.")
    ] = False,
    model: ModelName = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Also rank by this router trace. May be repeated."),
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="SIZE", help="The most to fetch.")] = None,
    convert: Annotated[
        bool, typer.Option("--convert", help="Replace legacy .npz experts with raw files.")
    ] = False,
    idle: Annotated[
        str | None,
        typer.Option(
            metavar="on|off", help="Let the daemon warm when the machine is idle and on mains."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Fetch the absent experts that heat and traces say will be needed."""
    from deltafin.cli.actions.warm import WarmOptions, run_warm, set_idle

    options = WarmOptions(plan, fetch, model, trace or [], budget, convert)
    if idle is None:
        run_warm(options, json)
    else:
        set_idle(idle, options, json)
