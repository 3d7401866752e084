"""Sorts a Kimi K3 reply into reasoning, response and tool calls, by its marker ids."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.chat import Delta, ToolCall
from deltafin.client.text.formats.k3_markup import Markup, unescape

_TAGS = ("think", "response", "tools", "call", "argument", "json", "message")
_ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')
# An opening tag with attributes, cut anywhere after its name.
_ATTRIBUTED = re.compile(
    r'(?:call|argument|json|message)(?: [\w-]+="[^"]*")*(?: [\w-]*(?:=(?:"[^"]*)?)?)?'
)


class _Section(Enum):
    REASONING = auto()
    BEFORE_RESPONSE = auto()
    RESPONSE = auto()
    TOOLS = auto()


@dataclass
class _Tag:
    """A tag whose separator has not come yet."""

    opens: bool
    text: str = ""
    mid_character: bool = False
    is_marked: bool = True

    def is_plausible(self) -> bool:
        if any(name.startswith(self.text) for name in _TAGS):
            return True
        return self.opens and _ATTRIBUTED.fullmatch(self.text) is not None


@dataclass
class _Argument:
    """One argument or, without a key, all of them as raw JSON."""

    key: str | None
    type: str
    text: str = ""

    def as_json(self) -> str:
        if self.type != "string":
            try:
                json_text.parse(self.text)
            except ValueError:
                pass  # The tool can still make sense of it, or refuse it, as a string.
            else:
                return self.text.strip()
        return json_text.spaced(self.text)


@dataclass
class _Call:
    """A call that has not been closed yet."""

    name: str
    arguments: list[_Argument] = field(default_factory=list)
    has_strays: bool = False
    """Words outside its arguments, which are probably one whose tag is broken."""

    def as_call(self) -> ToolCall | None:
        """None if it lacks a name, or its arguments fit neither of the two forms."""
        if not self.name or self.has_strays:
            return None
        if all(argument.key is not None for argument in self.arguments):
            pairs = (f"{json_text.spaced(each.key)}: {each.as_json()}" for each in self.arguments)
            return ToolCall(self.name, "{" + ", ".join(pairs) + "}")
        return ToolCall(self.name, self.arguments[0].text) if len(self.arguments) == 1 else None

    def as_text(self) -> str:
        pairs = (f"{each.key}={each.text}" if each.key else each.text for each in self.arguments)
        return f"{self.name}({', '.join(pairs)})"


class K3Parser:
    """Forgives missing tags. Text that fits nowhere, and any call cut short, comes out as text."""

    def __init__(self, markup: Markup, thinking: bool, tools: OfferedTools) -> None:
        self.tool_calls: list[ToolCall] = []
        self._markup, self._tools = markup, tools
        self._markers = (markup.open, markup.close, markup.sep, markup.end_of_msg)
        self._stream = markup.tokenizer.stream()
        self._place = _Section.REASONING if thinking else _Section.RESPONSE
        self._tag: _Tag | None = None
        self._call: _Call | None = None
        self._argument: _Argument | None = None
        self._blank = ""
        self._text = ""
        self._reasoning = ""

    @property
    def thinking(self) -> bool:
        return self._place is _Section.REASONING

    def push(self, token: int) -> Delta:
        if token not in self._markers:
            text = self._stream.push(token)
            if self._tag:
                self._tag.mid_character = not text
            self._read(text)
            return self._take()
        self._read(self._stream.flush())
        if token == self._markup.sep and self._argument and not self._tag:
            self._end_unmarked(self._argument)
        self._end_tag()
        if token in (self._markup.open, self._markup.close):
            self._tag = _Tag(opens=token == self._markup.open)
        return self._take()

    def finish(self, has_stopped: bool = True) -> Delta:
        self._read(self._stream.flush())
        self._end_tag()
        call = self._call.as_call() if self._call and self._call.arguments else None
        is_closed = has_stopped and not self._argument
        self._end_call(whole=bool(is_closed and call and self._tools.is_meant(call)))
        return self._take()

    def end_thinking(self) -> list[int]:
        markup = self._markup
        if self._place is _Section.REASONING:
            return self._tag_from_here("think", opens=False) + markup.opening("response")
        if self._place is _Section.BEFORE_RESPONSE:
            return self._tag_from_here("response", opens=True)
        return []

    def _tag_from_here(self, name: str, opens: bool) -> list[int]:
        markup, tag = self._markup, self._tag
        whole = markup.opening(name) if opens else markup.closing(name)
        if tag is None:
            return whole
        if tag.opens == opens and name.startswith(tag.text) and not tag.mid_character:
            return [*markup.text(name.removeprefix(tag.text)), markup.sep]
        return [markup.sep, *whole]

    def _read(self, text: str) -> None:
        if (
            self._tag is None
            and self._place is _Section.TOOLS
            and not self._argument
            and text.strip()
        ):
            self._blank += text[: len(text) - len(text.lstrip())]
            self._tag, text = (
                _Tag(opens=True, is_marked=False),
                text.lstrip(),
            )  # Its marker may be missing.
        if self._tag is None:
            self._write(text)
            return
        self._tag.text += text
        if not self._tag.is_plausible():
            # The marker was a stray one, and waiting for a separator would swallow the reply.
            text, self._tag = self._tag.text, None
            self._write(text)

    def _end_unmarked(self, argument: _Argument) -> None:
        """A closing tag that lacks its marker."""
        if argument.text.endswith(name := "json" if argument.key is None else "argument"):
            argument.text, self._argument = argument.text.removesuffix(name), None

    def _write(self, text: str) -> None:
        if self._call and not self._argument and any(map(str.isalnum, text)):
            self._call.has_strays = True
        if self._argument:
            self._argument.text += text
        elif self._place is _Section.REASONING:
            self._reasoning += text
        elif self._place is _Section.RESPONSE or text.strip():
            self._text += self._blank + text
            self._blank = ""
            self._place = _Section.RESPONSE
        else:
            self._blank += text  # Only layout, unless words follow before the next tag.

    def _end_tag(self) -> None:
        tag, self._tag = self._tag, None
        if tag is None or (name := tag.text.partition(" ")[0]) not in _TAGS:
            if tag and not tag.is_marked:
                self._write(tag.text)
            return
        attributes = {key: unescape(value) for key, value in _ATTRIBUTE.findall(tag.text)}
        self._argument, self._blank = None, ""
        if name in ("argument", "json"):
            if tag.opens and self._call:
                key = attributes.get("key", "") if name == "argument" else None
                self._argument = _Argument(key, attributes.get("type", "string"))
                self._call.arguments.append(self._argument)
            return
        self._end_call(whole=name in ("call", "tools", "message"))
        if name == "call" and tag.opens:
            self._call = _Call(attributes.get("tool", ""))
        if name in ("call", "tools"):
            self._place = _Section.TOOLS
        elif name == "think" and tag.opens:
            self._place = _Section.REASONING
        elif name == "think":
            self._place = _Section.BEFORE_RESPONSE if self.thinking else self._place
        else:
            self._place = _Section.RESPONSE

    def _end_call(self, whole: bool) -> None:
        call, self._call, self._argument = self._call, None, None
        if call is None:
            return
        # Arguments may be missing from a call that was cut short, so it must not be run.
        if whole and (ready := call.as_call()):
            self.tool_calls.append(ready)
        elif call.name or call.arguments:
            self._text += call.as_text()

    def _take(self) -> Delta:
        delta = Delta(self._text, self._reasoning)
        self._text = self._reasoning = ""
        return delta
