"""The interactive chat."""

import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.output import Output, create_output

from deltafin.cli.answers import Answers
from deltafin.cli.shell import say
from deltafin.client.decoding.reply import Reply
from deltafin.tiers.errors import DeltafinError

HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves."

Messages = list[dict[str, str]]


def converse(answers: Answers, ask: Callable[[Messages], Reply]) -> None:
    # The lines are remembered only in memory, since they may be private.
    editor: PromptSession[str] = PromptSession(output=_screen())
    messages: Messages = []
    answers.terminal.inform(HELP)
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
            messages = []
            answers.terminal.inform("The conversation starts anew.")
        elif line == "/help":
            answers.terminal.inform(HELP)
        elif line:
            messages = _turn(answers, ask, messages, line)


def _screen() -> Output | None:
    """Standard output where it is the terminal, since only there are dumb terminals known."""
    return None if sys.stdout.isatty() else create_output(always_prefer_tty=True)


def _turn(
    answers: Answers, ask: Callable[[Messages], Reply], past: Messages, line: str
) -> Messages:
    """The conversation afterwards. A turn that gave nothing leaves no trace in it."""
    asked = [*past, {"role": "user", "content": line}]
    reply = None
    try:
        reply = ask(asked)
        answers.show(reply)
    except KeyboardInterrupt:
        pass
    except DeltafinError as error:
        say(f"error: {error}")
    if reply is None or not (reply.text or reply.reasoning):
        return past
    answer = {"role": "assistant", "content": reply.text}
    return [*asked, answer | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})]
