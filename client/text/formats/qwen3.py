"""Qwen3's chat format. Its template tells whether a model thinks always, on request, or never."""

import contextlib
import re
from functools import cached_property, partial
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.call_reader import TaggedReader, json_call, named_call
from deltafin.client.text.chat import LEVELS, ChatRequest, Delta, ReplyParser, ToolCall
from deltafin.client.text.grammar import ReplyShape, reply_grammar
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, Tools
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.turns import Fields, in_call_order
from deltafin.tiers.errors import InputError, ModelError

TAGS = ("<tool_call>", "</tool_call>")

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
# The template prints past arguments as Python does, and the model follows it.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def parse_call(tools: Tools, text: str) -> list[ToolCall]:
    if not (function := _FUNCTION.fullmatch(text)):
        return [json_call(json_text.parse(text))]
    name, body = function.groups()
    if _PARAMETER.sub("", body).strip() or "</tool_call>\n<tool_call>" in body:
        raise ValueError("not one call")
    given = {key: _value(raw, _schema(tools, name, key)) for key, raw in _PARAMETER.findall(body)}
    return [named_call(name, given)]


def _schema(tools: Tools, name: str, key: str) -> Any:
    for tool in tools:
        with contextlib.suppress(LookupError, TypeError):
            if (function := tool.get("function", tool))["name"] == name:
                return function["parameters"]["properties"][key]
    return None


def _value(raw: str, schema: Any) -> Any:
    """Elements have no quotes, so only the schema tells the string "7" from the number."""
    types = _types(schema)
    try:
        value = json_text.parse(_CONSTANTS.get(raw, raw))
    except ValueError:
        return raw
    if "string" not in types:
        return value
    names = {dict: "object", list: "array", bool: "boolean", type(None): "null", float: "number"}
    fitting = {"integer", "number"} if type(value) is int else {names.get(type(value))}
    return value if fitting & types else raw


def _types(schema: Any) -> set[str]:
    if isinstance(schema, list):
        return set().union(*map(_types, schema))
    if isinstance(schema, dict):
        is_words = isinstance(words := schema.get("enum"), list) and str in map(type, words)
        keys = ("type", "anyOf", "oneOf")
        return _types([*(schema.get(key) for key in keys), "string" if is_words else None])
    return {schema} if isinstance(schema, str) else set()


THINK = ("<think>", "</think>")
_OPENING, _CLOSING = f"{THINK[0]}\n", f"\n{THINK[1]}\n\n"


class Qwen3Chat(TemplateChat):
    _STOPS = ("<|im_end|>",)

    @cached_property
    def thinks(self) -> bool:
        return self.opens_thinking or self._prompt(False).endswith(f"{THINK[1]}\n\n")

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the prompt ends inside the reasoning."""
        return self._prompt(True).endswith(_OPENING)

    def nearest_effort(self, effort: str) -> str | None:
        return None if self.thinks and effort in LEVELS else effort

    def parser(self, request: ChatRequest) -> ReplyParser:
        answer = super().parser(request)
        if not self.thinks or request.effort == "off":
            return answer
        opening, closing = map(self.id_of, THINK)
        return _Parser(self._tokenizer, opening, closing, self.opens_thinking, answer)

    def grammar(self, shape: ReplyShape) -> str:
        """Calls are JSON, also for Qwen3-Coder, since no schema can be kept to in its own form."""
        thinking, calls = "", ""
        if shape.thinks:
            opening, closing = self._terminals(*THINK)
            thinking = f'{"" if self.opens_thinking else opening} TEXT {closing} "\\n\\n"'
        if shape.calls:
            opening, closing = self._terminals(*TAGS)
            one = f'{opening} "\\n" call "\\n" {closing}'
            calls = one + f' ("\\n" {one})*' * shape.is_parallel
        return reply_grammar(shape, thinking, calls=calls)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        text = template.render(in_call_order(messages), tools, enable_thinking=effort != "off")
        return text + _CLOSING if effort == "off" and text.endswith(_OPENING) else text

    def _reader(self, tools: Tools) -> TaggedReader:
        return TaggedReader(*TAGS, partial(parse_call, tools))

    def _prompt(self, is_thinking: bool) -> str:
        messages = [{"role": "user", "content": "Hello"}]
        try:
            return self._template(False).render(messages, [], enable_thinking=is_thinking)
        except (InputError, ModelError):
            return ""  # The first chat says why.


class _Parser:
    """Reasoning between two tags, without the line ends that pad it, and then the answer."""

    def __init__(
        self, tokenizer: Tokenizer, opening: int, closing: int, is_open: bool, answer: ReplyParser
    ) -> None:
        self.tool_calls: list[ToolCall] = []
        self.thinking = True
        self._tokenizer, self._stream = tokenizer, tokenizer.stream()
        self._opening, self._closing, self._is_open = opening, closing, is_open
        self._answer = answer
        self._has_begun = False
        """Whether the present part has had more than line ends."""
        self._held = ""

    def push(self, token: int) -> Delta:
        if self.thinking and not self._is_open:
            self._is_open = self.thinking = token == self._opening
            if self.thinking:
                return Delta()
        if not self.thinking:
            return Delta(self._trimmed(self._answer.push(token).text))
        if token != self._closing:
            return self._reason(self._stream.push(token))
        last = self._reason(self._stream.flush())
        self.thinking = self._has_begun = False
        return last

    def finish(self) -> Delta:
        if self.thinking:
            return self._reason(self._stream.flush())
        text = self._trimmed(self._answer.finish().text)
        self.tool_calls = self._answer.tool_calls
        return Delta(text)

    def end_thinking(self) -> list[int]:
        text = _CLOSING if self._is_open else _OPENING + _CLOSING
        return self._tokenizer.encode_markup(text) if self.thinking else []

    def _reason(self, text: str) -> Delta:
        text = self._held + self._trimmed(text)
        kept = text.rstrip("\n")
        self._held = text[len(kept) :]
        return Delta(reasoning=kept)

    def _trimmed(self, text: str) -> str:
        text = text if self._has_begun else text.lstrip("\n")
        self._has_begun |= bool(text)
        return text
