"""Reads what the user types in a conversation."""

import sys
from collections.abc import Callable, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import Output, create_output

QUOTES = '"""'

Read = Callable[[], str]


def is_open(text: str) -> bool:
    """Whether Enter begins another line."""
    if text.lstrip().startswith(QUOTES):
        return QUOTES not in text.lstrip()[len(QUOTES) :]
    return text.endswith("\\")


def editor(earlier: Sequence[str]) -> Read:
    """It keeps no file of its own, since its lines may be private."""
    keys = KeyBindings()

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_open(buffer.text):
            buffer.text = _with_break(buffer.text)
            buffer.cursor_position = len(buffer.text)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    prompter: PromptSession[str] = PromptSession(
        output=_screen(), history=InMemoryHistory(earlier), key_bindings=keys
    )

    def read() -> str:
        try:
            return _unquoted(prompter.prompt("> ", prompt_continuation="  "))
        except KeyboardInterrupt:
            if prompter.default_buffer.text:
                return ""
            raise

    return read


def plain_lines() -> str:
    """`mlx.launch` has the terminal, and passes on whole lines."""
    print("> ", end="", file=sys.stderr, flush=True)
    text = input()
    while is_open(text):
        text = _with_break(text) + input()
    return _unquoted(text)


def _with_break(text: str) -> str:
    return (text if text.lstrip().startswith(QUOTES) else text.removesuffix("\\")) + "\n"


def _unquoted(text: str) -> str:
    inner = text.strip()
    if inner.startswith(QUOTES) and inner[len(QUOTES) :].endswith(QUOTES):
        return inner[len(QUOTES) : -len(QUOTES)].strip("\n")
    return inner


def _screen() -> Output | None:
    """Standard output where it is the terminal, since only there are dumb terminals known."""
    return None if sys.stdout.isatty() else create_output(always_prefer_tty=True)
