"""`deltafin remove`."""

from deltafin.cli.shell.arguments import announced_settings, confirm
from deltafin.cli.shell.output import say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.saved.files import forget_removed
from deltafin.daemon.protocol import Remove
from deltafin.tiers.census import survey
from deltafin.tiers.drives.health import UNREADABLE
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.names.origin import Origin, find_origin
from deltafin.tiers.sizes import format_size


def remove_model(model: str, yes: bool) -> None:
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
    for name in sorted({form.name for holding in known for form in holding.forms}):
        question += f" Its {name} spine is deleted."
    if not yes:
        confirm(question)
    with Terminal() as terminal:
        run_job(settings, Remove(open_request(settings, origin)), terminal)
    forget_removed(settings.home.states, settings.home.models)
    say(f"{model} is removed.")
