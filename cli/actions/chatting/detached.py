"""Answers that another process makes: starting one, being that process, and following one."""

import contextlib
import time

import typer
from msgspec.structs import replace

from deltafin.cli.actions.chatting.chat import Chat
from deltafin.cli.shell.interrupts import INTERRUPTED
from deltafin.cli.shell.model_text import ReplyPrinter
from deltafin.cli.shell.output import print_json, say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.background import flags_as_environment, start_in_background
from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.attachments import described
from deltafin.client.conversations.progress import activity_of
from deltafin.client.conversations.records import Conversation, Turn
from deltafin.client.conversations.transcript import ENDINGS
from deltafin.client.decoding.answer import Answer
from deltafin.client.decoding.reply import result_of
from deltafin.client.observer import Observer
from deltafin.daemon.protocol.activity import describe_activity
from deltafin.tiers.errors import DeltafinError, StoreError, attempt

LOG = "detached.log"
LOOK_EVERY_S = 0.25
START_S = 5.0
"""How long `--detach` waits for a refusal. A later one is shown to whoever follows."""
WARNING = "warning: "
_LAST = slice(-1, None)


def detach(chat: Chat, answering: Answering, as_json: bool) -> None:
    """The question is stored before the process starts, which inherits the lock."""
    settings, name = chat.settings, answering.conversation.id
    with answering:
        terms = replace(answering.conversation.terms, model=chat.source())
        answering.conversation = replace(answering.conversation, terms=terms)
        answering.keep(is_unseen=True)
        assert answering.lock.file
        lock = answering.lock.file.fileno()
        arguments = ["chat", f"--name={name}", f"--inherited-lock={lock}"]
        arguments += [] if chat.logprobs is None else [f"--logprobs={chat.logprobs}", "--json"]
        environment = flags_as_environment(settings.home, chat.flags)
        with attempt("start the answer's process", "try again."):
            start_in_background(arguments, environment, settings.home.logs / LOG, [lock])
        answering.lock.hand_over()
    deadline = time.monotonic() + START_S
    while True:
        chat.conversation, (turn,) = chat.history.read(name, _LAST, with_files=False)
        if turn.state != "running" or turn.weights or time.monotonic() > deadline:
            break
        time.sleep(LOOK_EVERY_S)
    _raise_failure(chat, turn)
    for file in turn.files:
        if file.image:
            say(f"Image: {described(file)}.")
    print_json(chat.conversation.summary()) if as_json else print(chat.conversation.name)
    say(f"The answer is being made. {chat.command} follows it, or prints it when it is done.")


def answer_unwatched(chat: Chat, lock: int) -> None:
    """What a terminal would show is stored with the answer, and none of it goes to the log."""
    notes, history, conversation = _Notes(), chat.history, chat.conversation
    inherited = history.locks.inherit(conversation.id, lock)
    with Answering(history, conversation, notes.warn, lock=inherited) as answering:
        answering.resume().notes = notes.lines
        answering.keep(is_unseen=True)
        with contextlib.suppress(DeltafinError), answering.ending("interrupted", lambda: True):
            from deltafin.client.model import load_with

            with load_with(chat.settings, notes) as model:
                answering.start(model, chat.logprobs).finish()
                answering.end()  # Whoever follows need not wait for the model to close.


def follow(chat: Chat, as_json: bool, with_notes: bool = True) -> None:
    """Prints the last answer from its start, for as long as it grows. Warnings always show."""
    terminal, shown = Terminal(), Turn()
    printer = ReplyPrinter(terminal)
    try:
        while True:
            chat.conversation, (turn,) = chat.history.read(chat.conversation.id, _LAST, False)
            if shown.asked_at not in (0, turn.asked_at):
                raise DeltafinError(f"Another question has been asked: {chat.command} follows it.")
            for note in turn.notes[len(shown.notes) :]:
                if with_notes or note.startswith(WARNING):
                    terminal.inform(note)
            _show_news(terminal, None if as_json else printer, shown, turn)
            shown = turn
            if turn.state != "running":
                break
            if as_json or not (turn.text or turn.reasoning):
                terminal.follow(lambda: _progress(chat))
            time.sleep(LOOK_EVERY_S)
    except KeyboardInterrupt:
        terminal.inform(f"The answer goes on. {chat.command} follows it again.")
        raise typer.Exit(INTERRUPTED) from None
    finally:
        terminal.end_progress()
        printer.end()
    if as_json and (turn.tokens or turn.state != "failed"):
        print_json(_result(chat, chat.conversation, turn))
    if chat.conversation.is_unseen:
        with contextlib.suppress(StoreError):  # On a full disk, it is only shown once more.
            chat.history.mark_seen(chat.conversation)
    _raise_failure(chat, turn)
    if turn.state != "done":
        terminal.inform(f"{ENDINGS[turn.state]} {chat.command} goes on with it.")


def _show_news(terminal: Terminal, printer: ReplyPrinter | None, shown: Turn, turn: Turn) -> None:
    if printer and (turn.text, turn.reasoning) != (shown.text, shown.reasoning):
        terminal.end_progress()
        if not (turn.text.startswith(shown.text) and turn.reasoning.startswith(shown.reasoning)):
            printer.end()
            terminal.inform("The answer starts again.")
            shown = Turn()
        printer.write(turn.reasoning[len(shown.reasoning) :], turn.text[len(shown.text) :])


def _progress(chat: Chat) -> str:
    activity = activity_of(chat.settings.home, chat.conversation)
    return describe_activity(activity) if activity else "Loading the model"


def _result(chat: Chat, conversation: Conversation, turn: Turn) -> dict[str, object]:
    """The prompt's ids and the figures are stored only when an answer ends."""
    made = Answer(output_ids=list(turn.output_ids), text=turn.text, reasoning=turn.reasoning)
    made.finish_reason = "stop" if turn.state == "done" else "interrupt"
    result = chat.history.result(conversation) or result_of(made)
    return result | {"finish_reason": "interrupt", "error": turn.error} if turn.error else result


def _raise_failure(chat: Chat, turn: Turn) -> None:
    if turn.state == "failed":
        raise DeltafinError(f"{turn.error} The question is kept: {chat.command} tries it again.")
    if turn.state == "interrupted":
        raise DeltafinError(f"The answer's process has ended: {chat.command} goes on with it.")


class _Notes(Observer):
    MOST = 50

    def __init__(self) -> None:
        self.lines: list[str] = []

    def inform(self, text: str) -> None:
        if len(self.lines) < self.MOST:
            self.lines.append(text)

    def warn(self, text: str) -> None:
        self.inform(WARNING + text)
