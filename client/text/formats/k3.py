"""Kimi K3's chat format: writes a conversation as the ids that the model was trained on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from deltafin.client.text import json_text
from deltafin.client.text.chat import ChatRequest, ReplyParser
from deltafin.client.text.conversation import Conversation, PastCall, Turn, read_conversation
from deltafin.client.text.formats.k3_grammar import k3_grammar
from deltafin.client.text.formats.k3_markup import Markup
from deltafin.client.text.formats.k3_parser import K3Parser
from deltafin.client.text.grammar import ReplyShape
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


class K3Chat:
    """Thinks at effort `max` unless the request says otherwise."""

    thinks: bool = True
    keeps_reasoning: bool = True
    stop_ids: frozenset[int] = frozenset()

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.markup = Markup(folder, tokenizer)

    def nearest_effort(self, effort: str) -> str:
        return "high" if effort == "medium" else effort

    def encode(self, request: ChatRequest) -> list[int]:
        return [token for ids in self._prompt(read_conversation(request)) for token in ids]

    def parser(self, request: ChatRequest) -> ReplyParser:
        return K3Parser(self.markup, thinking=request.effort != "off")

    def grammar(self, shape: ReplyShape) -> str:
        return k3_grammar(self.markup, shape)

    def _prompt(self, conversation: Conversation) -> Iterator[list[int]]:
        if conversation.effort == "medium":
            raise InputError("K3's effort cannot be 'medium'; use low, high, max or off.")
        thinking = conversation.effort != "off"
        if conversation.tools:
            yield self._notice("tool-declare", _TOOLS + _fenced(conversation.tools))
        if thinking:
            yield self._notice("thinking-effort", _EFFORT.format(conversation.effort or "max"))
        yield from self._history(conversation.messages, thinking)
        if conversation.tool_choice in _TOOL_CHOICES:
            yield self._notice("tool-choice", _TOOL_CHOICES[conversation.tool_choice])
        if wanted := conversation.json_format:
            if wanted.schema is None:
                text = _RESPONSE_FORMAT.format("json_object")
            else:
                text = _RESPONSE_FORMAT.format("json_schema") + _SCHEMA + _fenced(wanted.schema)
            yield self._notice("response-format", text)
        yield self.markup.opening("message", role="assistant")
        yield self.markup.opening("think" if thinking else "response")

    def _history(self, messages: list[Turn], thinking: bool) -> Iterator[list[int]]:
        markup = self.markup
        calls: list[PastCall] = []
        results = 0
        for role, run in groupby(messages, key=lambda message: message.role):
            for message in _in_call_order(list(run), calls) if role == "tool" else run:
                body = markup.text(*message.parts)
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

    def _assistant(self, message: Turn, response: list[int], thinking: bool) -> list[int]:
        markup = self.markup
        body: list[int] = []
        if thinking:
            reasoning = message.reasoning if message.reasoning.strip() else ""
            body += markup.element("think", markup.text(reasoning))
        body += markup.element("response", response)
        if message.calls:
            calls: list[int] = []
            for index, call in enumerate(message.calls, start=1):
                arguments = self._arguments(call)
                calls += markup.element("call", arguments, tool=call.name, index=str(index))
            body += markup.element("tools", calls)
        return markup.message("assistant", body, name=message.name)

    def _arguments(self, call: PastCall) -> list[int]:
        markup = self.markup
        if isinstance(call.arguments, str):
            return markup.element("json", markup.text(call.arguments), type="object")
        ids: list[int] = []
        for key, value in call.arguments.items():
            kind = next(name for each, name in _ARGUMENT_TYPES.items() if isinstance(value, each))
            text = value if kind == "string" else json_text.spaced(value)
            ids += markup.element("argument", markup.text(text), key=key, type=kind)
        return ids

    def _notice(self, kind: str, text: str) -> list[int]:
        return self.markup.message("system", self.markup.text(text), type=kind)


def _fenced(value: object) -> str:
    return f"```json\n{json_text.canonical(value)}\n```"


def _in_call_order(results: list[Turn], calls: list[PastCall]) -> list[Turn]:
    """Ids are not rendered, so only its place and name tie a result to its call."""
    ids = [call.id for call in calls]
    if not all(result.tool_call_id and result.tool_call_id in ids for result in results):
        return results
    return [
        replace(result, tool=calls[ids.index(result.tool_call_id)].name)
        for result in sorted(results, key=lambda result: ids.index(result.tool_call_id))
    ]


def _tool_name(result: Turn, calls: list[PastCall], position: int) -> str:
    if name := result.tool or result.name:
        return name
    if position < len(calls):
        return calls[position].name
    raise InputError(
        "A tool message answers no call of the assistant message before it; "
        "give it that call's tool_call_id, or the tool's name."
    )
