"""Prints what a model wrote: its answer on standard output, its reasoning on standard error."""

import re
import sys
from typing import TextIO

from deltafin.cli.shell.hangup import HangUp
from deltafin.cli.shell.progress import Terminal

# A model must not be able to drive the terminal.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str, stream: TextIO) -> str:
    return _CONTROLS.sub("\ufffd", text) if stream.isatty() else text


class ReplyPrinter:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._reasoning = _Lines(sys.stderr, terminal, is_dim=True)
        self._text = _Lines(sys.stdout, terminal)

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning.is_open

    def write(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._terminal.end_progress()
        self._reasoning.write(reasoning)
        if text:
            self._reasoning.end(gap=True)
        self._text.write(text)

    def end(self) -> None:
        self._reasoning.end()
        self._text.end()


class _Lines:
    """A stream of model text, which ends with a line break."""

    def __init__(self, stream: TextIO, terminal: Terminal, is_dim: bool = False) -> None:
        self._stream = stream
        self._terminal = terminal
        self._is_terminal = stream.isatty()
        self._is_dim = is_dim and terminal.console.color_system is not None
        self._last = ""

    @property
    def is_open(self) -> bool:
        return bool(self._last)

    def write(self, text: str) -> None:
        if not text:
            return
        self._last = text
        shown = harmless(text, self._stream)
        with HangUp.writing(self._stream, self._is_terminal):
            self._stream.write(f"\x1b[2m{shown}\x1b[0m" if self._is_dim else shown)
            self._stream.flush()
        if self._stream is sys.stderr or (self._is_terminal and sys.stderr.isatty()):
            self._terminal.is_mid_line = not text.endswith("\n")

    def end(self, gap: bool = False) -> None:
        if self._last:
            self.write("\n" * (gap + (not self._last.endswith("\n"))))
            self._last = ""
