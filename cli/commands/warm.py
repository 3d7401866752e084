"""`deltafin warm`."""

from typing import Annotated

from deltafin.cli.shell.arguments import Json, ModelName, option, switch


def warm(
    plan: Annotated[
        bool, switch("--plan", "Only say what would be fetched. This is the default.")
    ] = False,
    fetch: Annotated[
        bool, switch("--fetch", "Fetch them, the best first. Run it again to resume.")
    ] = False,
    model: ModelName = None,
    trace: Annotated[
        list[str] | None, option("FILE", "Also rank by this router trace. May be repeated.")
    ] = None,
    budget: Annotated[str | None, option("SIZE", "The most to fetch.")] = None,
    rate_limit: Annotated[str | None, option("SIZE", "The most to fetch in a second.")] = None,
    convert: Annotated[
        bool, switch("--convert", "Replace legacy .npz experts with raw files.")
    ] = False,
    idle: Annotated[
        str | None, option("on|off", "Let the daemon warm when the machine is idle and on mains.")
    ] = None,
    json: Json = False,
) -> None:
    """Fetch the absent experts that heat and traces say will be needed."""
    from deltafin.cli.actions.warm import WarmOptions, run_warm, set_idle

    options = WarmOptions(plan, fetch, model, trace or [], budget, convert, rate_limit)
    if idle is None:
        run_warm(options, json)
    else:
        set_idle(idle, options, json)
