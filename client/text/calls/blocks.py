"""Reads the calls between two markers with a parser such as mlx-lm's, and checks what it gives.

Those parsers make a call of nearly any text, skip what they cannot read, and trim values.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.syntax import (
    OPENING,
    CutShortError,
    Notation,
    WrittenCalls,
    after_blank,
    forgiven,
    named_call,
)
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.control_escape import new_secret

MOST_ENDS = 16
"""How many end markers may stand within one block's strings."""

_NAME = re.compile(r"[\w.:/-]+")
# More markup, or a name and then markup. Words that only mention a marker go on otherwise.
_HEAD = regex.compile(rf"""\s*+(?:["']|(?:{_NAME.pattern})?+\s*+[<{{\[(])""")
_JSON = re.compile(r"(?:\[\s*)?\{")
_CDATA = re.compile(r"\s*<!\[CDATA\[(.*)\]\]>\s*", re.DOTALL)
_STAND_IN = f"v{new_secret()}_"


@dataclass(frozen=True)
class Elements:
    """Arguments that stand between tags, without quotes."""

    key: str
    """What each starts with."""
    opening: str
    """The pattern of the tag before a value."""
    closing: str
    has_cdata: bool = False


@dataclass(frozen=True)
class CallBlock:
    start: str
    end: str
    """Empty if the calls end with their JSON."""
    parse: Callable[[str], Any]
    """From the text between them, the name and arguments of one call, or a list of those."""
    elements: Elements | None = None

    @cached_property
    def opening(self) -> "regex.Pattern[str]":
        """Where a call in this or any other notation may start."""
        return regex.compile(f"{regex.escape(self.start)}|{OPENING.pattern}")

    def read(self, text: str, at: int, tools: OfferedTools, is_last: bool) -> WrittenCalls | None:
        """As `read_calls` does."""
        at = after_blank(text, at)
        if not text.startswith(self.start, at):
            if not is_last and self.start.startswith(text[at : at + len(self.start)]):
                raise CutShortError
            return None
        at += len(self.start)
        if not (head := _HEAD.match(text, at, partial=True)):
            return None
        # A grammar has every model write JSON, since only that can be kept to a schema.
        is_json = head[0].strip() == "{"
        values, first = list[re.Match[str]](), None
        for end in itertools.islice(self._ends(text, at, None if is_json else values), MOST_ENDS):
            first = first or end
            if calls := self._calls(text, at, end, values, tools):
                return WrittenCalls(calls, end + len(self.end), Notation.BLOCK)
        # With another start before its end, it may be cut short within a value that quotes a call.
        is_settled = is_last or (self.elements and not is_json)
        if is_settled and first and self.start not in text[at:first]:
            return None
        if is_last and (calls := self._calls(text, at, len(text), values, tools)):
            return WrittenCalls(calls, len(text), Notation.NONE)
        raise CutShortError

    @cached_property
    def _value(self) -> re.Pattern[str]:
        """Only a closing tag with more markup after it ends a value."""
        tags = self.elements
        assert tags
        closing = rf"{re.escape(tags.closing)}(?=\s*(?:<|\Z))"
        return re.compile(rf"({tags.opening})(?P<value>.*?)(?:(?P<closing>{closing})|\Z)", re.S)

    def _ends(self, text: str, at: int, values: list[re.Match[str]] | None) -> Iterator[int]:
        """Where the block may end. It adds the values that it passes over."""
        if not self.end:
            with contextlib.suppress(ValueError, RecursionError):
                if json_start := _JSON.search(text, at):
                    yield json.JSONDecoder().raw_decode(text, json_start.start())[1]
            return
        while True:
            end = text.find(self.end, at)
            if self.elements and values is not None:
                opening = re.compile(self.elements.opening)
                tag = opening.search(text, at, len(text) if end < 0 else end)
                if tag and (value := self._value.match(text, tag.start())):
                    values.append(value)
                    at = value.end()
                    continue
            if end < 0:
                return
            yield end
            if self.elements and values is not None:
                return
            at = end + len(self.end)

    def _calls(
        self, text: str, at: int, end: int, values: list[re.Match[str]], tools: OfferedTools
    ) -> list[ToolCall]:
        """None at all, unless everything in the text is accounted for."""
        with contextlib.suppress(Exception):  # The parsers raise whatever a text leads them to.
            if text[at:end].lstrip().startswith("{"):
                entry = forgiven(text[at:end])
                return [named_call(entry["name"], entry["arguments"])]
            # The parser sees a stand-in for each value, which so keeps its blank space and tags.
            left, body = {f"{_STAND_IN}{n}": value for n, value in enumerate(values)}, ""
            for stand_in, value in left.items():
                body, at = body + text[at : value.start("value")] + stand_in, value.end("value")
            body += text[at:end]
            if self.elements and not (
                body.count(self.elements.key) == len(values) and self.start not in body
            ):
                return []
            found, calls = self.parse(body), []
            for entry in found if isinstance(found, list) else [found]:
                name, given = entry["name"], entry["arguments"]
                if self.elements:
                    given = {k: self._typed(left.pop(v), name, k, tools) for k, v in given.items()}
                if not _NAME.fullmatch(name):
                    return []
                calls.append(named_call(name, json_text.parse(json_text.spaced(given))))
            return [] if left else calls
        return []

    def _typed(self, value: re.Match[str], name: str, key: str, tools: OfferedTools) -> Any:
        assert self.elements
        text = value["value"]
        if not value["closing"] or self._lacks_closing(text):
            raise ValueError("not a call")
        if self.elements.has_cdata and (wrapped := _CDATA.fullmatch(text)):
            text = wrapped[1]
        return text if 'string="true"' in value[1] else tools.schema(name).at(key).read(text)

    def _lacks_closing(self, value: str) -> bool:
        """Whether the next argument has run into it."""
        assert self.elements
        return len(re.findall(self.elements.opening, value)) > value.count(self.elements.closing)
