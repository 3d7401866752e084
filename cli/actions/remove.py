"""`deltafin remove`."""

import contextlib
from functools import partial

from deltafin.cli.shell.arguments import announced_settings, confirm
from deltafin.cli.shell.output import say, warn
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.conversations.forgetting import forget_last_chat_with, last_chat_is_with
from deltafin.client.conversations.history import History
from deltafin.client.conversations.records import Conversation
from deltafin.client.saved.files import forget_removed
from deltafin.daemon.protocol import Remove
from deltafin.daemon.settings import Settings
from deltafin.tiers.census import Survey, survey
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.health import UNREADABLE
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.names import find_model
from deltafin.tiers.names.origin import Origin
from deltafin.tiers.recovery.keeper import Keeper
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.locks import is_locked, try_lock


def remove_model(model: str, yes: bool) -> None:
    settings = announced_settings()
    home, found = settings.home, survey(settings.home)
    if stray := next((stray for stray in found.strays if stray.id == model), None):
        origin, folders = Origin(stray.id), ", ".join(map(str, stray.folders))
        question = f"Delete {folders}, which no installed model of this home accounts for?"
    else:
        origin, question = _installed(home, found, model)
    away = [drive for drive in found.drives if drive.state in UNREADABLE]
    if away and not origin.is_folder:
        raise StoreError(f"{away[0].problem} Its part of {model} could not be deleted.")
    if not yes:
        confirm(question)
    _delete(settings, origin)
    _forget_conversations(home, origin.name)
    say(f"{model} is removed.")


def _installed(home: Home, found: Survey, model: str) -> tuple[Origin, str]:
    """The model that is meant, and the question to ask."""
    # By the name that `status` shows first, since a folder may be gone by now.
    known = [holding for holding in found.holdings if model in (holding.name, holding.source)]
    origin = Origin(known[0].source) if known else find_model(home, model)
    known = [holding for holding in found.holdings if holding.source == origin.name]
    if not known:
        for stray in found.strays:
            warn(stray.problem)
        if not found.strays:
            _forget_conversations(home, origin.name)  # A removal may have been cut short.
        raise ModelError(f"{model} is not installed: `deltafin list` shows what is.")
    size = format_size(sum(sum(holding.bytes_on_drives.values()) for holding in known))
    question = f"Delete the {size} that was downloaded of {model}?"
    if any(holding.bytes_in_place for holding in known):
        question += " What was imported stays as it is."
    if origin.is_folder:
        question = f"Forget {origin.name}? The folder itself stays as it is."
    for name in sorted({form.name for holding in known for form in holding.forms}):
        question += f" Its {name} spine is deleted."
    count = int(last_chat_is_with(home, origin.name))
    with contextlib.suppress(StoreError):
        count += sum(_goes_with(origin.name, each) for each in History(home).listed())
    if count:
        question += f" Its unnamed conversations, {count:,} in all, are deleted."
    return origin, question


def _delete(settings: Settings, origin: Origin) -> None:
    """Without a daemon where none runs, since a full disk may have no room to start one."""
    home = settings.home
    with contextlib.ExitStack() as stack:
        try:
            lock = try_lock(home.lock)
            is_free = bool(lock and stack.enter_context(lock))
        except OSError:
            is_free = not is_locked(home.lock)
        if is_free:
            drives = DriveSet(home)
            drives.look()
            Keeper(home, drives).remove_named(origin.name)
            return
    with Terminal() as terminal:
        run_job(settings, Remove(open_request(settings, origin)), terminal)


def _forget_conversations(home: Home, name: str) -> None:
    forget_last_chat_with(home, name)
    forget_removed(home.states, home.models, is_strict=True)
    History(home).delete(partial(_goes_with, name))


def _goes_with(model: str, conversation: Conversation) -> bool:
    return conversation.terms.model == model and not conversation.given_name
