"""`deltafin verify`."""

import typer

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.daemon.protocol import Verify
from deltafin.tiers.census import survey
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.names import find_model
from deltafin.tiers.names.origin import Origin, short_name


def verify_models(model: str | None, repair: bool, refetch: bool) -> None:
    settings = announced_settings()
    origins, strays = [] if model is None else [find_model(settings.home, model)], []
    if model is None:
        found = survey(settings.home)
        origins, strays = [Origin(holding.source) for holding in found.holdings], found.strays
    for stray in strays:
        print(stray.problem)
    if not (origins or strays):
        say("No model is installed.")
    is_sound = not strays
    for origin in origins:
        name = short_name(origin.name)
        try:
            with Terminal() as terminal:
                done = run_job(
                    settings, Verify(open_request(settings, origin), repair, refetch), terminal
                )
            lines, problems = done.lines, done.problems
        except ModelError as error:
            if model is not None:
                raise
            lines, problems = [], [str(error)]
        print("\n".join(f"{name}: {line}" for line in (*lines, *problems)))
        if any(" damaged" in p or " differs" in p or " missing" in p for p in problems) and not (
            repair or origin.is_folder
        ):
            say("`deltafin verify --repair` fetches what is damaged again.")
        is_sound = is_sound and not problems
    if not is_sound:
        raise typer.Exit(1)
