"""The interactive chat."""

import functools
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.output import Output, create_output

from deltafin.cli.actions.answers import Answers
from deltafin.cli.shell.output import say
from deltafin.cli.shell.pooling import is_pooled
from deltafin.client.decoding.reply import Reply
from deltafin.client.last_chat import Chat
from deltafin.tiers.errors import DeltafinError, PoolError

HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves."
POOLED_HELP = "/clear forgets the conversation, and /exit leaves. Ctrl-C ends `mlx.launch`."
RECALLED = 60


def converse(answers: Answers, chat: Chat) -> None:
    read, hint = (_plain_line, POOLED_HELP) if is_pooled() else (_editor(), HELP)
    answers.terminal.inform(hint)
    if questions := chat.questions:
        last = " ".join(questions[-1].split())
        shown = last[:RECALLED] + "..." * (len(last) > RECALLED)
        answers.terminal.inform(f"Going on from question {len(questions):,}, {shown!r}.")
    if chat.is_unfinished:
        _turn(answers, chat, chat.go_on)
    while True:
        try:
            line = read().strip()
        except (KeyboardInterrupt, EOFError):
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            chat.clear()
            answers.terminal.inform("The conversation starts anew.")
        elif line == "/help":
            answers.terminal.inform(hint)
        elif line:
            _turn(answers, chat, functools.partial(chat.ask, line))


def _editor() -> Callable[[], str]:
    # The editor remembers its lines only in memory, since they may be private.
    editor: PromptSession[str] = PromptSession(output=_screen())

    def read() -> str:
        try:
            return editor.prompt("> ")
        except KeyboardInterrupt:
            if editor.default_buffer.text:
                return ""
            raise

    return read


def _plain_line() -> str:
    """`mlx.launch` has the terminal, and passes on whole lines."""
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _screen() -> Output | None:
    """Standard output where it is the terminal, since only there are dumb terminals known."""
    return None if sys.stdout.isatty() else create_output(always_prefer_tty=True)


def _turn(answers: Answers, chat: Chat, ask: Callable[[], Reply]) -> None:
    try:
        answers.show(ask(), chat.note)
    except KeyboardInterrupt:
        pass
    except PoolError:
        raise
    except DeltafinError as error:
        say(f"error: {error}")
