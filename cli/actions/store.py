"""Imports, verifies and removes models."""

import typer

from deltafin.cli.actions.drives import absolute
from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import confirm, say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.saved.files import forget_removed
from deltafin.daemon.protocol import Remove, Verify
from deltafin.daemon.protocol.jobs import ForgetImport, Import
from deltafin.daemon.settings import upstream_root
from deltafin.tiers.census import census, survey
from deltafin.tiers.drives.health import UNREADABLE
from deltafin.tiers.errors import InputError, ModelError, StoreError
from deltafin.tiers.installed.recognition import recognise
from deltafin.tiers.names.origin import Origin, find_origin, short_name
from deltafin.tiers.sizes import format_size


def import_folder(path: str | None, model: str | None, convert: bool, forget: bool) -> None:
    settings, path = announced_settings(), upstream_root() if path is None else path
    if not path:
        raise InputError("Name the folder to import, or set DELTAFIN_ROOT.")
    if forget:
        if model or convert:
            raise InputError("--forget goes with neither --model nor --convert.")
        with Terminal() as terminal:
            say(run_job(settings, ForgetImport(absolute(path)), terminal).lines[0])
        return
    found = recognise(path, model)
    folder = str(found.folder)
    target = open_request(settings, Origin(found.repo or folder))
    request = Import(target, folder, found.kind, found.revision, found.is_guess, convert)
    with Terminal() as terminal:
        done = run_job(settings, request, terminal)
    for line in done.lines:
        say(line)
    say(f"{short_name(done.model or folder)} is ready, and is now the default model.")


def verify(model: str | None, repair: bool, refetch: bool) -> None:
    settings = announced_settings()
    if model is None:
        origins = [Origin(holding.source) for holding in census(settings.home)]
    else:
        origins = [find_origin(model)]
    if not origins:
        say("No model is installed.")
    is_sound = True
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


def remove(model: str, yes: bool) -> None:
    settings = announced_settings()
    found = survey(settings.home)
    holdings = found.holdings
    # By the name that `status` shows first, since a folder may be gone by now.
    known = [holding for holding in holdings if model in (holding.name, holding.source)]
    origin = Origin(known[0].source) if known else find_origin(model)
    known = [holding for holding in holdings if holding.source == origin.name]
    if not known:
        raise ModelError(f"{model} is not installed: `deltafin status` lists what is.")
    away = [drive for drive in found.drives if drive.state in UNREADABLE]
    if away and not origin.is_folder:
        raise StoreError(f"{away[0].problem} Its part of {model} could not be deleted.")
    size = format_size(sum(sum(holding.bytes_on_drives.values()) for holding in known))
    question = f"Delete the {size} that was downloaded of {model}?"
    if any(holding.bytes_in_place for holding in known):
        question += " What was imported stays as it is."
    if origin.is_folder:
        question = f"Forget {origin.name}? The folder itself stays as it is."
    if any(holding.int8 for holding in known):
        question += " Its int8 spine is deleted."
    if not yes:
        confirm(question)
    with Terminal() as terminal:
        run_job(settings, Remove(open_request(settings, origin)), terminal)
    forget_removed(settings.home.states, settings.home.models)
    say(f"{model} is removed.")
