"""What a family must say about its tool calls, since a template does not say how to read them."""

from collections.abc import Collection, Sequence
from typing import Protocol

from deltafin.client.text.chat import ToolCall


class CallReader(Protocol):
    """Takes the calls out of one reply's text and passes the rest on."""

    calls: list[ToolCall]

    def feed(self, text: str) -> str:
        """The text that can no longer be part of a call."""

    def finish(self) -> str:
        """The text still held back."""


class CallSyntax(Protocol):
    """How a family spells tool calls in its text."""

    def write(self, calls: Sequence[ToolCall], controls: Collection[str]) -> str:
        """Past calls, for a template that leaves them out, given the control tokens on offer."""

    def reader(self) -> CallReader:
        """A fresh reader for one reply."""
