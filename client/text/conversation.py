"""OpenAI-style messages: how they are checked, and the typed shape that chat formats work from."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deltafin.client.text import json_text
from deltafin.client.text.chat import LEVELS, ChatRequest, JsonFormat, ToolChoice
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.tiers.errors import InputError


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ContentPart(BodyObject):
    type: str = Field(examples=["text"])
    text: str | None = None
    refusal: str | None = None


Content = Annotated[
    list[ContentPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart]),
]


def text_parts(content: list[ContentPart], place: str) -> list[dict[str, str]]:
    parts = []
    for index, part in enumerate(content):
        if part.type not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
            why = f"only text is read, not {part.type!r:.40}; remove the part."
            raise unsupported(f"{place}[{index}]", why)
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise ParameterError(f"{place}[{index}].text", "it is missing; send a string.")
        parts.append({"type": "text", "text": text})
    return parts


class Called(BodyObject):
    name: str = Field(min_length=1)
    """Of any length, since the model may have written it, or a namespace may precede it."""
    arguments: str | dict[str, Any] = ""


class MessageCall(BodyObject):
    id: str | None = None
    function: Called


def _wrapped(call: object) -> object:
    return {"function": call} | call if isinstance(call, dict) else call


class ChatMessage(BodyObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[Annotated[MessageCall, BeforeValidator(_wrapped)]] = Field([])
    tool_call_id: str | None = None
    tool: str | None = None
    tools: list[dict[str, Any]] = Field([])


class _Messages(BodyObject):
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] = Field([])


@dataclass(frozen=True)
class PastCall:
    """A tool call in the history. Arguments that are not JSON stay the text they were."""

    id: str | None
    name: str
    arguments: dict[str, Any] | str


@dataclass(frozen=True)
class Turn:
    """One turn. `fields` is all that was sent, since a template may read any of it."""

    role: str
    parts: list[str]
    name: str | None
    reasoning: str
    calls: list[PastCall]
    tool: str | None
    tool_call_id: str | None
    tools: list[dict[str, Any]]
    fields: dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A request that is valid for some family, though perhaps not for every one."""

    messages: list[Turn]
    tools: list[dict[str, Any]]
    effort: str | None
    tool_choice: ToolChoice
    json_format: JsonFormat | None


def read_conversation(request: ChatRequest) -> Conversation:
    given = json_text.checked_copy({"messages": request.messages, "tools": request.tools})
    checked = _Messages.read(given)
    if not checked.messages:
        raise InputError("The request has no messages; send at least one.")
    if (effort := request.effort) not in (*LEVELS, "off", None):
        raise InputError(f"The effort cannot be {effort!r:.60}; use {', '.join(LEVELS)} or off.")
    sent = given["messages"]
    turns = [_turn(each, sent[n], f"messages[{n}]") for n, each in enumerate(checked.messages)]
    return Conversation(turns, checked.tools, effort, request.tool_choice, request.json_format)


def _turn(message: ChatMessage, fields: dict[str, Any], place: str) -> Turn:
    role = "system" if message.role == "developer" else message.role
    if message.tool_calls and role != "assistant":
        raise InputError(f"The {role} message {place} has tool_calls; give them to an assistant.")
    if message.tools and role != "system":
        raise InputError(f"The {role} message {place} has tools; put them in a system message.")
    reasoning = message.reasoning_content or message.reasoning
    return Turn(
        role=role,
        parts=[part["text"] for part in text_parts(message.content, f"{place}.content")],
        name=message.name or None,
        reasoning=reasoning if isinstance(reasoning, str) else "",
        calls=[_past_call(call, place) for call in message.tool_calls],
        tool=message.tool,
        tool_call_id=message.tool_call_id,
        tools=message.tools,
        fields=fields,
    )


def _past_call(call: MessageCall, place: str) -> PastCall:
    name, arguments = call.function.name, call.function.arguments
    if isinstance(arguments, str):
        try:
            value = json_text.parse(arguments) if arguments.strip() else {}
        except ValueError:
            return PastCall(call.id, name, arguments)
        if not isinstance(arguments := json_text.checked_copy(value), dict):
            raise InputError(f"A call in {place} has other arguments than a JSON object; send one.")
    return PastCall(call.id, name, arguments)
