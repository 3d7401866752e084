"""Takes tool calls out of a reply's text, since a template does not say how to read them."""

from collections.abc import Callable
from typing import Protocol

from deltafin.client.text import json_text
from deltafin.client.text.chat import ToolCall


class CallReader(Protocol):
    """Takes the calls out of one reply's text and passes the rest on."""

    calls: list[ToolCall]

    def feed(self, text: str) -> str:
        """The text that can no longer be part of a call."""

    def finish(self) -> str:
        """The text still held back."""


class TaggedReader:
    """For calls between two tags. What is tagged and is no call comes out as text."""

    def __init__(self, opening: str, closing: str, parse: Callable[[str], list[ToolCall]]) -> None:
        """`parse` raises ValueError unless all that it is given is calls."""
        self.calls: list[ToolCall] = []
        self._opening, self._closing, self._parse = opening, closing, parse
        self._held = ""

    def feed(self, text: str) -> str:
        self._held += text
        return self._scan(is_last=False)

    def finish(self) -> str:
        return self._scan(is_last=True)

    def _scan(self, is_last: bool) -> str:
        text = ""
        while (start := self._held.find(self._opening)) >= 0:
            # Blank space beside a call belongs to the call.
            words = self._release(len(self._held[:start].rstrip()))
            text, start = text + words, start - len(words) + len(self._opening)
            if not self._take_calls(start, is_last):
                if not is_last:
                    return text
                text += self._release(start)
        if is_last:
            return text + self._release(len(self._held.rstrip() if self.calls else self._held))
        starts = range(max(0, len(self._held) - len(self._opening)), len(self._held) + 1)
        undecided = next(at for at in starts if self._opening.startswith(self._held[at:]))
        return text + self._release(len(self._held[:undecided].rstrip()))

    def _take_calls(self, start: int, is_last: bool) -> bool:
        held, end = self._held, start - 1
        while end < len(held):
            # An argument may spell the closing tag, and a reply may stop without one.
            if (end := held.find(self._closing, end + 1)) < 0:
                if not is_last:
                    break
                end = len(held)
            try:
                self.calls += self._parse(held[start:end].strip())
            except ValueError:
                continue
            self._held = held[end + len(self._closing) :]
            return True
        return False

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text


def named_call(name: object, arguments: object) -> ToolCall:
    """From arguments that are an object or its JSON text. Anything else is a ValueError."""
    if isinstance(arguments, str):
        arguments = json_text.parse(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, json_text.spaced(arguments))


def json_call(entry: object) -> ToolCall:
    """From an object with a name and arguments."""
    if not isinstance(entry, dict):
        raise ValueError("not a call")
    # With other keys beside it, a lone name may have its arguments somewhere unexpected.
    return named_call(entry.get("name"), entry.get("arguments", {} if len(entry) == 1 else None))
