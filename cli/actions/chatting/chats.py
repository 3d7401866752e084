"""`deltafin chats` and `deltafin forget`."""

import sys
import time

from rich.cells import cell_len, set_cell_size

from deltafin.cli.shell.arguments import announced_settings, confirm
from deltafin.cli.shell.model_text import harmless
from deltafin.cli.shell.output import print_json, say, warn
from deltafin.client.conversations.forgetting import forget_state
from deltafin.client.conversations.history import History, UnknownConversationError, open_history
from deltafin.client.conversations.records import Conversation
from deltafin.client.conversations.transcript import json_of, markdown_of
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.installed.names import installed_models
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.records import DamagedError

STOP_S = 10.0


def list_chats(as_json: bool) -> None:
    settings = announced_settings()
    found = open_history(settings.home, warn).listed()
    if as_json:
        print_json({"chats": [each.summary() for each in found]})
    elif not found:
        is_off = settings.saved_state == 0
        why = "none is kept while saved_state is off" if is_off else "`deltafin chat` starts one"
        say(f"There is no conversation: {why}.")
    else:
        names = {model.source: model.name for model in installed_models(settings.home)}
        rows = [("NAME", "ASKED", "TURNS", "MODEL", "ANSWER", "TITLE")]
        rows += [_row(each, names) for each in found]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        for *cells, title in rows:
            line = "  ".join([*map(set_cell_size, cells, widths), title])
            print(harmless(line, sys.stdout).rstrip())


def show_chat(name: str | None, as_json: bool, is_whole: bool) -> None:
    history = _history()
    conversation, turns = history.read(_chosen(history, name).id)
    if as_json:
        print_json(json_of(conversation, turns))
    else:
        sys.stdout.write(harmless(markdown_of(conversation, turns, is_whole), sys.stdout))


def rename_chat(name: str, new_name: str) -> None:
    _history().rename(name, new_name)
    say(f"It is named {new_name!r}, and only `deltafin forget --all` would forget it.")


def stop_chat(name: str | None) -> None:
    history = _history()
    chosen = history.all() if name is None else [_chosen(history, name)]
    # By the lock, since a terminal's question is stored only when its model has loaded.
    running = [each for each in chosen if history.locks.is_taken(each.id)]
    if len(running) > 1:
        names = ", ".join(each.name for each in running)
        raise InputError(f"Several answers are being made: name one of {names}.")
    if not running:
        say("No answer is being made there." if name else "No answer is being made.")
        return
    has_ended = history.locks.stop(running[0].id, STOP_S)
    when = "is stopped" if has_ended else "stops after the step under way"
    say(f"The answer {when}, and what it has is kept.")


def delete_chats(names: list[str], yes: bool) -> None:
    history = _history()
    chosen = {each.id: each.name for each in (_chosen(history, name) for name in names)}
    if not yes and sys.stdin and sys.stdin.isatty():
        confirm(f"Delete {', '.join(chosen.values())}?")
    count = len(history.delete(lambda each: each.id in chosen))
    say(f"Deleted {_count(count)}. Saved state may hold the tokens until `deltafin forget`.")


def forget(with_named: bool, yes: bool, as_json: bool) -> None:
    home = announced_settings().home
    history = History(home)
    if with_named and not yes:
        confirm(f"Delete {_named(history)}, with all saved state and every other conversation?")
    size, before = forget_state(home), history.size()
    try:
        gone = history.delete_all() if with_named else history.delete(lambda c: not c.given_name)
    except DamagedError as error:
        raise StoreError(f"{error} Or delete it with `deltafin forget --all`.") from error
    # The first time made room on a full disk. Their answers could save more until they were gone.
    size += max(0, before - history.size()) + forget_state(home)
    count, left = sum(bool(each.turns) for each in gone), len(history.listed())
    if as_json:
        print_json({"bytes": size})
        return
    also = f" and {_count(count)}" if count else ""
    stay = f" Of {_count(left)} with a name, the text stays: --all deletes that." if left else ""
    done = f"Deleted {format_size(size)} of saved state{also}."
    say((done if size or count else "Nothing was saved.") + stay)


def _history() -> History:
    return open_history(announced_settings().home, warn)


def _chosen(history: History, name: str | None) -> Conversation:
    if name is None:
        for latest in history.listed():
            return latest
        raise InputError("There is no conversation: `deltafin chat` starts one.")
    if found := history.find(name):
        return found
    raise UnknownConversationError(name)


def _named(history: History) -> str:
    try:
        count = sum(bool(each.given_name) for each in history.all())
    except StoreError:
        return "the named conversations"
    return f"the {count:,} named conversation{'s' * (count != 1)}"


def _count(count: int) -> str:
    return f"{count:,} conversation{'s' * (count != 1)}"


def _row(conversation: Conversation, names: dict[str, str]) -> tuple[str, str, str, str, str, str]:
    asked = time.strftime("%Y-%m-%d %H:%M", time.localtime(conversation.asked_at))
    model, state = conversation.terms.model, conversation.state
    shown = f"{state}, unseen" if conversation.is_unseen and state != "running" else state
    model = names.get(model) or short_name(model)
    return conversation.name, asked, f"{conversation.turns:,}", model, shown, conversation.title
