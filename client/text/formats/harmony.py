"""gpt-oss's chat format, Harmony: its template, and what that would drop or refuse."""

import contextlib
import enum
import re
from collections.abc import Callable

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.syntax import Notation, forgiven, named_call
from deltafin.client.text.chat import ChatRequest, Delta, ToolCall
from deltafin.client.text.grammar import ReplyShape, literal, reply_grammar
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.turns import Fields, answered, joined, with_one_system, without_strays

_NEXT = "<|end|><|start|>assistant"
_ANALYSIS, _FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final"))
NO_THINKING = _ANALYSIS + _NEXT

_RECIPIENT = re.compile(r"(?:to=|(?<=commentary )(?=functions\.))([^\s<{]+)")
# What a call's header has beside its recipient.
_AROUND = re.compile(r"(?:\s|assistant|<\|(?:channel|constrain)\|>|commentary|analysis|json|code)*")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_MARKUP = re.compile(r"^\s*assistant|<\|(?:channel|constrain)\|>\s*[a-z]*|\bto(?:=[^\s<]*|$)")


class _Channel(enum.Enum):
    HEADER = enum.auto()
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


class HarmonyParser:
    """Words outside any message, and a call that is cut short or unwanted, come out as text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        id_of: Callable[[str], int],
        request: ChatRequest,
        tools: OfferedTools,
    ) -> None:
        self.tool_calls: list[ToolCall] = []
        self._tokenizer, self._stream = tokenizer, tokenizer.stream()
        self._message, self._channel = id_of("<|message|>"), id_of("<|channel|>")
        self._borders = {id_of("<|start|>"), id_of("<|end|>")}
        self._tools = tools
        self._is_fresh = request.effort != "off" and not request.continues
        """Nothing has come yet, and reasoning is expected."""
        self._place = _Channel.TEXT if request.continues else _Channel.HEADER
        self._held = self._recipient = ""
        self._out = {_Channel.TEXT: "", _Channel.REASONING: ""}
        self._gaps = dict(self._out)
        """What sets the next words of each kind apart from an earlier message's."""
        self._written: set[_Channel] = set()

    @property
    def thinking(self) -> bool:
        return self._is_fresh or self._place is _Channel.REASONING

    def push(self, token: int) -> Delta:
        self._is_fresh, in_header = False, self._place is _Channel.HEADER
        if token == self._message and in_header:
            self._begin_body()
        elif token in self._borders:
            self._end_message()
        elif token != self._message:
            if token == self._channel and not in_header:
                self._end_message()
            self._read(self._stream.push(token))
        return self._take()

    def finish(self, has_stopped: bool = True) -> Delta:
        was_thinking = self._place is _Channel.REASONING
        self._end_message(has_stopped, is_cut=not has_stopped)
        self._place = _Channel.REASONING if was_thinking else self._place
        return self._take()

    def end_thinking(self) -> list[int]:
        if not self.thinking:
            return []
        # With tools, the model still chooses between an answer and a call.
        text = (NO_THINKING if self._is_fresh else _NEXT) + ("" if self._tools else _FINAL)
        return self._tokenizer.encode_markup(text)

    def _read(self, text: str) -> None:
        if self._place in self._out:
            self._write(self._place, text)
            return
        self._held += text
        if self._place is _Channel.HEADER and not _may_be_header(self._held):
            self._place, text, self._held = _Channel.TEXT, self._held, ""
            self._write(_Channel.TEXT, text)

    def _begin_body(self) -> None:
        header, self._held = self._held + self._stream.flush(), ""
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        if recipient:
            self._place, self._recipient = _Channel.CALL, recipient[1]
        else:
            is_analysis = channel and channel[1] == "analysis"
            self._place = _Channel.REASONING if is_analysis else _Channel.TEXT

    def _end_message(self, ends_reply: bool = False, is_cut: bool = False) -> None:
        self._read(self._stream.flush())
        header, brace, body = self._held.partition("{")
        found = _RECIPIENT.search(header) if self._place is _Channel.HEADER and brace else None
        if found and _AROUND.fullmatch(header.replace(found[0], "", 1)):
            # The marker before its arguments is missing.
            self._recipient, self._held = found[1], brace + body
            self._end_call(ends_reply, is_faultless=False)
        elif self._place is _Channel.CALL:
            is_faultless = self._recipient.startswith("functions.") and bool(self._held.strip())
            self._end_call(ends_reply, is_faultless and not is_cut)
        elif self._place is _Channel.HEADER and not "assistant".startswith(self._held):
            self._write(_Channel.TEXT, _MARKUP.sub("", self._held).strip())
        self._place, self._held = _Channel.HEADER, ""
        self._gaps |= dict.fromkeys(self._written, "\n\n")

    def _end_call(self, ends_reply: bool, is_faultless: bool) -> None:
        name, body = self._recipient.removeprefix("functions."), self._held.strip() or "{}"
        with contextlib.suppress(ValueError):
            call = named_call(name, forgiven(body))
            if not (ends_reply and self._tools.is_meant(call)):
                call = named_call(name if is_faultless and self._tools else None, body)
            self.tool_calls.append(call)
            return
        self._write(_Channel.TEXT, f"{self._recipient}({self._held})")

    def _write(self, kind: _Channel, text: str) -> None:
        if text:
            self._out[kind] += self._gaps[kind] + text
            self._gaps[kind] = ""
            self._written.add(kind)

    def _take(self) -> Delta:
        out, self._out = self._out, dict.fromkeys(self._out, "")
        return Delta(out[_Channel.TEXT], out[_Channel.REASONING])


def _may_be_header(text: str) -> bool:
    rest = text.removeprefix("assistant").lstrip()
    starts = "to=", "<|", "commentary to="
    is_start = any(each.startswith(rest) or rest.startswith(each) for each in starts)
    return is_start or "assistant".startswith(text)


_LEVELS = {None: "medium", "off": "low", "max": "high"}


class HarmonyChat(TemplateChat):
    # Some releases name only the first, and a call would then not end its reply.
    _STOPS = ("<|return|>", "<|call|>")
    _NOTATION = Notation.NONE
    thinks = has_one_system = True

    def nearest_effort(self, effort: str) -> str:
        return "high" if effort == "max" else effort

    def _parser(self, request: ChatRequest, tools: OfferedTools) -> HarmonyParser:
        return HarmonyParser(self._tokenizer, self.id_of, request, tools)

    def grammar(self, shape: ReplyShape) -> str:
        """A call ends the reply, so there is at most one."""
        names = (f"<|{name}|>" for name in ("start", "end", "channel", "constrain", "message"))
        start, end, channel, constrain, message = self._terminals(*names)

        def call(name: str, arguments: str) -> str:
            header = literal(f"commentary to=functions.{name} ")
            return f'{channel} {header} {constrain} "json" {message} {arguments}'

        analysis = f'({channel} "analysis" {message} TEXT {end} {start} "assistant")?'
        thinking, final = analysis * shape.thinks, f'{channel} "final" {message}'
        return reply_grammar(shape, thinking, final, "call", call, has_preamble=False)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        for tool in tools:
            if isinstance(function := tool.get("function"), dict):
                _suit_template(function)
        turns = with_one_system(_one_call_a_turn(without_strays(messages)))
        text = template.render(turns, tools, reasoning_effort=_LEVELS.get(effort, effort))
        return text + NO_THINKING if effort == "off" and template.opens_reply else text


def _suit_template(function: Fields) -> None:
    """It fails without a description, and on a choice's default that is not a string."""
    function["description"] = function.get("description") or ""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for each in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if is_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json_text.spaced(each["default"])


def _one_call_a_turn(messages: list[Fields]) -> list[Fields]:
    """The template writes only a message's first call, and gives each result to the latest."""
    results = {id(call): messages[place] for place, call in answered(messages).items()}
    turns = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if not calls and message["role"] != "tool":
            turns.append({"role": message["role"], "content": message["content"]})
        # It has one place for what came before a call.
        thought = message.get("reasoning_content")
        before = joined([thought or "", message["content"]]) if calls else ""
        for call in calls:
            turns.append({"role": "assistant", "thinking": before, "tool_calls": [call]})
            turns += [results[id(call)]] if id(call) in results else []
            before = ""
    return turns
