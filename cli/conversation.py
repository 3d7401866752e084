"""The interactive chat."""

import functools
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.output import Output, create_output

from deltafin.cli.answers import Answers
from deltafin.cli.shell import say
from deltafin.client.decoding.last_chat import Chat
from deltafin.client.decoding.reply import Reply
from deltafin.tiers.errors import DeltafinError

HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves."
RECALLED = 60


def converse(answers: Answers, chat: Chat) -> None:
    # The editor remembers its lines only in memory, since they may be private.
    editor: PromptSession[str] = PromptSession(output=_screen())
    answers.terminal.inform(HELP)
    if questions := chat.questions:
        last = " ".join(questions[-1].split())
        shown = last[:RECALLED] + "..." * (len(last) > RECALLED)
        answers.terminal.inform(f"Going on from question {len(questions):,}, {shown!r}.")
    if chat.is_unfinished:
        _turn(answers, chat, chat.go_on)
    while True:
        try:
            line = editor.prompt("> ").strip()
        except KeyboardInterrupt:
            if editor.default_buffer.text:
                continue
            return
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            chat.clear()
            answers.terminal.inform("The conversation starts anew.")
        elif line == "/help":
            answers.terminal.inform(HELP)
        elif line:
            _turn(answers, chat, functools.partial(chat.ask, line))


def _screen() -> Output | None:
    """Standard output where it is the terminal, since only there are dumb terminals known."""
    return None if sys.stdout.isatty() else create_output(always_prefer_tty=True)


def _turn(answers: Answers, chat: Chat, ask: Callable[[], Reply]) -> None:
    try:
        answers.show(ask(), chat.note)
    except KeyboardInterrupt:
        pass
    except DeltafinError as error:
        say(f"error: {error}")
