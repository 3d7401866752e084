"""The interactive chat, and its commands."""

import contextlib
import difflib
import os.path
import re
import shlex
from collections.abc import Callable

import typer
from msgspec.structs import replace

from deltafin.cli.actions.answers import Answers
from deltafin.cli.actions.chatting.chat import Chat
from deltafin.cli.actions.chatting.detached import follow
from deltafin.cli.actions.chatting.keyboard import editor, plain_lines
from deltafin.cli.shell.hangup import HangUp
from deltafin.cli.shell.output import say
from deltafin.cli.shell.pooling import is_pooled
from deltafin.client.conversations.attachments import attached_path, described, images_in, with_rows
from deltafin.client.conversations.image_costs import rows_before_loading
from deltafin.client.conversations.records import Attachment, title_of
from deltafin.client.conversations.transcript import ENDINGS
from deltafin.client.text.tokenizers.utf8 import mended_text
from deltafin.daemon import setting_parsers as parsers
from deltafin.tiers.errors import DeltafinError, InputError, PoolError, StoreError
from deltafin.tiers.installed.names import installed_models, name_of

HINT = "Ctrl-C stops an answer, /help lists the commands, and Ctrl-D or /bye leaves."
POOLED_HINT = "/help lists the commands, and /bye leaves. Ctrl-C ends `mlx.launch`."
HELP = '''\
/model [NAME]    Show the models, or go on with another
/effort [LEVEL]  Show or set how much it thinks: low, medium, high, max or off
/system [TEXT]   Show or set the system message. "/system off" removes it
/file [PATH]     Attach a text or an image to the next question. "/file off" drops them
/retry           Answer the last question anew
/continue        Go on with an unfinished answer
/clear           Start a new conversation
/bye             Leave, as Ctrl-D, /exit and /quit do
For a line break, press Alt-Enter, end the line with \\, or put the text between """ and """.
Up recalls earlier questions. To send a /word as a question, type //word.'''
RECALLED = 60
MOST_EARLIER = 200
LEAVING = "bye", "exit", "quit"
OLLAMAS = {"load": "model", "set": "system or /effort", "show": "model or /system"}

# A path such as /etc/hosts is no command, and neither is a comment in pasted code.
_COMMAND = re.compile(r"/([^\s/*]+|$)(?:\s+(.*))?", re.DOTALL)


def converse(chat: Chat, files: tuple[Attachment, ...], go_on: bool, as_json: bool) -> None:
    """An answer that is there to be read does not wait for the model to load."""
    conversation = chat.conversation
    if images := images_in(files):
        rows_before_loading(chat.settings.home, chat.source(), images)  # For its refusal.
    if conversation.turns:
        _, (last,) = chat.history.read(conversation.id, slice(-1, None), with_files=False)
        words = " ".join(last.question.split()) or title_of(last)
        shown = words[:RECALLED] + "..." * (len(words) > RECALLED)
        say(f"Going on from question {conversation.turns:,}, {shown!r}.")
    if conversation.is_to_be_followed:
        try:
            follow(chat, as_json, with_notes=False)
        except DeltafinError as error:
            say(f"error: {error}")
    with Answers(as_json, **chat.flags) as answers:
        InteractiveChat(answers, chat, files).hold(go_on, conversation.is_to_be_followed)


class InteractiveChat:
    def __init__(self, answers: Answers, chat: Chat, files: tuple[Attachment, ...]) -> None:
        self._answers, self._chat, self._files = answers, chat, files
        self._inform = answers.terminal.inform
        chat.terms = replace(chat.terms, model=answers.model.info.name)
        self._commands: dict[str, Callable[[str], None]] = {
            "model": self._model,
            "effort": self._effort,
            "system": self._system,
            "file": self._file,
        }
        self._bare_commands: dict[str, Callable[[], None]] = {
            "help": lambda: self._inform(HELP),
            "?": lambda: self._inform(HELP),
            "retry": self._retry,
            "continue": self._continue,
            "clear": self._clear,
        }

    def hold(self, go_on: bool, was_shown: bool) -> None:
        """With `go_on`, it first finishes even an answer that was stopped on purpose."""
        read = plain_lines if is_pooled() else editor(self._earlier_questions())
        self._inform(POOLED_HINT if is_pooled() else HINT)
        if not was_shown:
            self._try(lambda: self._take_up(go_on))
        if self._files:
            self._try(self._file, "")
        while not HangUp.has_come:
            try:
                line = read()
            except (KeyboardInterrupt, EOFError):
                break
            command = _COMMAND.fullmatch(line)
            if command and command[1].lower() in LEAVING:
                break
            if command:
                self._try(self._obey, command[1].lower(), command[2] or "")
            elif line:
                is_escaped = line.startswith("//") and _COMMAND.fullmatch(line[1:])
                self._try(self._ask, line[1:] if is_escaped else line)
        if self._chat.history.is_kept and self._chat.conversation.turns:
            self._inform(f"{self._chat.command} comes back to this conversation.")

    def _try(self, action: Callable[..., None], *arguments: str) -> None:
        try:
            action(*arguments)
        except (KeyboardInterrupt, typer.Exit):
            pass
        except PoolError:
            raise
        except DeltafinError as error:
            say(f"error: {error}")

    def _earlier_questions(self) -> list[str]:
        with contextlib.suppress(StoreError):
            found = self._chat.history.latest_questions(MOST_EARLIER)
            return [f"/{each}" if _COMMAND.fullmatch(each) else each for each in found]
        return []

    def _take_up(self, go_on: bool) -> None:
        state = self._chat.conversation.state
        if state == "interrupted" or (go_on and state != "done"):
            self._continue()
        elif state != "done":
            self._inform(f"{ENDINGS[state]} /continue goes on with it.")

    def _obey(self, name: str, argument: str) -> None:
        if name in self._commands:
            self._commands[name](argument)
        elif name not in self._bare_commands:
            known = [*self._commands, *self._bare_commands, *LEAVING]
            close = [OLLAMAS[name]] if name in OLLAMAS else difflib.get_close_matches(name, known)
            hint = f"Did you mean /{close[0]}?" if close else "/help lists them."
            raise InputError(f"{f'/{name}'!r:.60} is no command, and was not sent. {hint}")
        elif argument:
            raise InputError(f"/{name} takes nothing after it.")
        else:
            self._bare_commands[name]()

    def _ask(self, question: str) -> None:
        chat = self._chat
        chat.refresh()
        before = chat.conversation
        try:
            chat.show(self._answers, chat.ask(question, self._files))
        finally:
            if chat.conversation is not before:  # A question that was refused keeps its files.
                self._files = ()

    def _retry(self) -> None:
        chat = self._chat
        chat.refresh()
        if not chat.conversation.turns:
            raise InputError("There is no question to answer anew: ask one.")
        if not chat.terms.options.get("temperature") or "seed" in chat.terms.options:
            self._inform("Only --temperature without --seed gives another text each time.")
        chat.show(self._answers, chat.retry())

    def _continue(self) -> None:
        chat = self._chat
        chat.refresh()
        if chat.conversation.state == "running":
            follow(chat, self._answers.as_json, with_notes=False)
        else:
            chat.show(self._answers, chat.resume())

    def _clear(self) -> None:
        chat = self._chat
        is_kept = chat.history.is_kept and chat.conversation.turns
        kept = f" {chat.command} comes back to the last one." if is_kept else ""
        chat.clear()
        self._files = ()
        self._inform(f"The conversation starts anew.{kept}")

    def _model(self, name: str) -> None:
        answers, chat, home = self._answers, self._chat, self._answers.settings.home
        if name and is_pooled():
            raise InputError("A pool runs one model: start `mlx.launch` again with another.")
        if name:
            answers.change_model(name)
            chat.terms = replace(chat.terms, model=answers.model.info.name)
        current = name_of(home, answers.model.info.name)
        others = [each.name for each in installed_models(home) if each.name != current]
        listed = f" Also installed: {', '.join(others)}." if others and not name else ""
        self._inform(f"The model is {current}.{listed}")

    def _effort(self, level: str) -> None:
        chat = self._chat
        if not self._answers.model.info.thinks:
            raise InputError("This model does not think: /model goes on with another.")
        if level:
            chat.terms = replace(chat.terms, effort=parsers.one_of(*parsers.EFFORTS)(level))
        own = "the model's own"
        self._inform(f"The effort is {chat.terms.effort or own}.")

    def _system(self, text: str) -> None:
        chat = self._chat
        if text:
            chat.terms = replace(chat.terms, system=None if text == "off" else mended_text(text))
        system = chat.terms.system
        self._inform("No system message is set." if system is None else f"System: {system!r}")

    def _file(self, path: str) -> None:
        files = () if path == "off" else self._files
        if path not in ("", "off"):
            for each in _paths(path):
                files = attached_path(files, each)
        rows = map(self._answers.model.image_rows, images_in(files))
        listed = ", ".join(map(described, with_rows(files, rows)))
        self._files = files
        self._inform(f"The next question takes {listed or 'no file'}.")


def _paths(text: str) -> list[str]:
    """A file that is dropped on a terminal comes quoted, and one that is typed does not."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
            return shlex.split(text)
    return [text]
