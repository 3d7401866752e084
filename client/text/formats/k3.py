"""Kimi K3's chat format: writes a conversation as the ids that the model was trained on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.reader import with_calls
from deltafin.client.text.calls.syntax import Notation
from deltafin.client.text.chat import ChatRequest, ReplyParser
from deltafin.client.text.conversation import ChatTurn, CheckedChat, PastCall, read_conversation
from deltafin.client.text.formats.k3_grammar import k3_grammar
from deltafin.client.text.formats.k3_markup import Markup
from deltafin.client.text.formats.k3_parser import K3Parser
from deltafin.client.text.grammar import ReplyShape
from deltafin.client.text.image_parts import PlacedImage
from deltafin.client.text.mending import UNKNOWN_TOOL
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.tiers.errors import InputError

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\n"
    "The system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
# The wording offers `medium`, although the model's own encoder refuses it.
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel "
    "(not including the response channel), supported values include "
    "`low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": (
        "The system is invoked with `tool_choice=required`.\n"
        "You MUST call tools in the next message."
    ),
    "none": (
        "The system is invoked with `tool_choice=none`.\n"
        "You MUST NOT call any tools in the next message."
    ),
}
_RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) "
    "or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n"
_ARGUMENT_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",  # Before int, of which it is a kind.
    int: "number",
    float: "number",
    type(None): "null",
    dict: "object",
    list: "array",
}


class Argument(NamedTuple):
    key: str
    value: object
    text: str
    """The value as the prompt has it."""


class K3Chat:
    """Thinks at effort `max` unless the request says otherwise."""

    thinks: bool = True
    keeps_reasoning: bool = True
    has_one_system: bool = False
    stop_ids: frozenset[int] = frozenset()

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.markup = Markup(folder, tokenizer)

    def nearest_effort(self, effort: str) -> str:
        return "high" if effort == "medium" else effort

    def encode(self, request: ChatRequest) -> list[int]:
        if request.variables:
            request.note("K3 has no chat template, so chat_template_kwargs only set its thinking.")
        pieces = self._prompt(read_conversation(request), request.opens_reply)
        return [token for ids in pieces for token in ids]

    def images_in(self, request: ChatRequest, prompt: list[int]) -> list[PlacedImage]:
        turns = _in_prompt_order(read_conversation(request).messages)
        return list(self.markup.placed((each for turn in turns for each in turn.images), prompt))

    def parser_maker(self, request: ChatRequest) -> Callable[[], ReplyParser]:
        tools, thinking = OfferedTools(request), request.effort != "off" and not request.continues
        return lambda: with_calls(K3Parser(self.markup, thinking, tools), tools, Notation.NONE)

    def grammar(self, shape: ReplyShape) -> str:
        return k3_grammar(self.markup, shape)

    def _prompt(self, conversation: CheckedChat, opens_reply: bool) -> Iterator[list[int]]:
        if conversation.effort == "medium":
            raise InputError("K3's effort cannot be 'medium'; use low, high, max or off.")
        thinking = conversation.effort != "off"
        if conversation.tools:
            yield self._notice("tool-declare", _TOOLS + _fenced(conversation.tools))
        if thinking:
            yield self._notice("thinking-effort", _EFFORT.format(conversation.effort or "max"))
        *past, last = conversation.messages
        yield from self._history(past + [last] * (not conversation.continues), thinking)
        if conversation.tool_choice in _TOOL_CHOICES:
            yield self._notice("tool-choice", _TOOL_CHOICES[conversation.tool_choice])
        if wanted := conversation.json_format:
            if wanted.schema is None:
                text = _RESPONSE_FORMAT.format("json_object")
            else:
                text = _RESPONSE_FORMAT.format("json_schema") + _SCHEMA + _fenced(wanted.schema)
            yield self._notice("response-format", text)
        if not opens_reply:
            return
        yield self.markup.opening("message", role="assistant")
        if conversation.continues:
            yield self._thought(last) * thinking + self.markup.opening("response")
            yield self.markup.text(*last.parts)
        else:
            yield self.markup.opening("think" if thinking else "response")

    def _history(self, messages: list[ChatTurn], thinking: bool) -> Iterator[list[int]]:
        markup = self.markup
        calls: list[PastCall] = []
        results = 0
        for message in _in_prompt_order(messages):
            role, body = message.role, markup.content(message.content)
            if role == "assistant":
                calls, results = message.calls, 0
                yield self._assistant(message, body, thinking)
            elif role == "tool":
                tool = _tool_name(message, calls, results)
                results += 1
                yield markup.message(role, body, tool=tool, index=str(results))
            else:
                if message.tools:
                    yield self._notice("tool-declare", _MORE_TOOLS + _fenced(message.tools))
                # A declaration has no room for content, so any follows as its own message.
                if body or not message.tools:
                    yield markup.message(role, body, name=message.name)

    def _assistant(self, message: ChatTurn, response: list[int], thinking: bool) -> list[int]:
        markup = self.markup
        body = self._thought(message) * thinking + markup.element("response", response)
        if message.calls:
            calls: list[int] = []
            for index, call in enumerate(message.calls, start=1):
                arguments = self._arguments(call)
                calls += markup.element("call", arguments, tool=call.name, index=str(index))
            body += markup.element("tools", calls)
        return markup.message("assistant", body, name=message.name)

    def _thought(self, message: ChatTurn) -> list[int]:
        reasoning = message.reasoning if message.reasoning.strip() else ""
        return self.markup.element("think", self.markup.text(reasoning))

    def _arguments(self, call: PastCall) -> list[int]:
        markup, arguments = self.markup, self._spelled(call)
        if isinstance(arguments, str):
            return markup.element("json", markup.text(arguments), type="object")
        ids: list[int] = []
        for key, value, text in arguments:
            kind = next(name for each, name in _ARGUMENT_TYPES.items() if isinstance(value, each))
            ids += markup.element("argument", markup.text(text), key=key, type=kind)
        return ids

    def _spelled(self, call: PastCall) -> list[Argument] | str:
        """Text, if they are no object."""
        if isinstance(call.arguments, str):
            return call.arguments
        return [
            Argument(key, value, value if isinstance(value, str) else json_text.spaced(value))
            for key, value in call.arguments.items()
        ]

    def _notice(self, kind: str, text: str) -> list[int]:
        return self.markup.message("system", self.markup.text(text), type=kind)


def _fenced(value: object) -> str:
    return f"```json\n{json_text.canonical(value)}\n```"


def _in_prompt_order(messages: list[ChatTurn]) -> Iterator[ChatTurn]:
    calls: list[PastCall] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        turns = list(run)
        yield from _in_call_order(turns, calls) if role == "tool" else turns
        calls = turns[-1].calls if role == "assistant" else calls


def _in_call_order(results: list[ChatTurn], calls: list[PastCall]) -> list[ChatTurn]:
    """Ids are not rendered, so only its place and name tie a result to its call."""
    ids = [call.id for call in calls]
    if not all(result.tool_call_id and result.tool_call_id in ids for result in results):
        return results
    return [
        replace(result, tool=calls[ids.index(result.tool_call_id)].name)
        for result in sorted(results, key=lambda result: ids.index(result.tool_call_id))
    ]


def _tool_name(result: ChatTurn, calls: list[PastCall], position: int) -> str:
    if name := result.tool or result.name:
        return name
    return calls[position].name if position < len(calls) else UNKNOWN_TOOL
