"""OpenAI-style messages: how they are checked, and the typed shape that chat formats work from.

A client sends its history again on every turn, so a fault in it is mended and not refused.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from deltafin.client.text import json_text
from deltafin.client.text.chat import LEVELS, ChatRequest, JsonFormat, ToolChoice
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.client.text.tokenizers.utf8 import mended_text
from deltafin.tiers.errors import InputError

UNKNOWN_TOOL = "unknown"
DAMAGED_TEXT = "A request has damaged text, and U+FFFD stands for what is no character."
_TEXTS = "text", "input_text", "output_text", "reasoning_text", "refusal"
_THOUGHTS = "thinking", "reasoning", "redacted_thinking"
_MEDIA = "image", "image_url", "input_image", "input_audio", "file", "input_file", "video_url"
_ROLES = {"function": "tool", "model": "assistant"}

Note = Callable[[str], None]


def as_parts(content: object) -> object:
    parts = [content] if isinstance(content, str | dict) else content
    if not isinstance(parts, list):
        return parts
    return [
        {"type": "text", "text": each} if isinstance(each, str) else each
        for each in parts
        if each is not None
    ]


def _as_result(given: object) -> object:
    """A tool's result may be any JSON value."""
    parts: Any = given if isinstance(given, list) else as_parts([given])
    if parts and all(map(_is_part, parts)):
        return parts
    return as_parts(json_text.spaced(given)) if given not in ([], None) else []


def _is_part(given: object) -> bool:
    kind = isinstance(given, dict) and given.get("type")
    is_text = isinstance(given, dict) and isinstance(given.get("text"), str)
    return kind in _MEDIA or (kind in _TEXTS and is_text)


class ContentPart(BodyObject):
    type: str = Field("text", examples=["text"])
    text: str | None = None
    refusal: str | None = None


Content = Annotated[
    list[ContentPart],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[ContentPart]),
]
ToolResult = Annotated[Content, BeforeValidator(_as_result, json_schema_input_type=Any)]


def left_out(kind: str, note: Note) -> str:
    """What the model reads in the place of a part that is not text."""
    note(f"A part of the type {kind!r:.40} is left out of a history, since only text is read.")
    return f"[A part of the type {kind:.40} was left out here, since only text can be read.]"


def not_text(place: str, kind: str) -> ParameterError:
    return unsupported(place, f"only text is read, not {kind!r:.40}; remove the part.")


def texts_of(content: list[ContentPart], place: str | None, note: Note) -> list[str]:
    """With a `place`, it is the user's new message, which can still be sent in another form."""
    texts = []
    for index, part in enumerate(content):
        text = part.refusal if part.type == "refusal" else part.text
        if place and part.type not in _TEXTS:
            raise not_text(f"{place}[{index}]", part.type)
        if place and text is None:
            raise ParameterError(f"{place}[{index}].text", "it is missing; send a string.")
        if part.type not in _THOUGHTS:
            texts.append(text or "" if part.type in _TEXTS else left_out(part.type, note))
    return texts


class Called(BodyObject):
    name: str = ""
    """Of any length, since the model may have written it, or a namespace may precede it."""
    arguments: Any = ""


class MessageCall(BodyObject):
    id: str | int | None = None
    function: Called


def _wrapped(call: object) -> object:
    if not isinstance(call, dict) or call.get("function") is not None:
        return call
    if isinstance(custom := call.get("custom"), dict):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        return call | {"function": function}
    return call | {"function": call}


def _in_todays_form(given: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str):
        return given
    message = given | {"role": _ROLES.get(role, role)}
    if message["role"] == "tool" and message.get("content") is not None:
        message["content"] = _as_result(message["content"])
    if message["role"] == "assistant" and isinstance(message.get("content"), int | float):
        message["content"] = json_text.spaced(message["content"])
    if isinstance(calls := message.get("tool_calls"), list) or not calls:
        message["tool_calls"] = [call for call in calls or () if call is not None]
    if isinstance(call := message.get("function_call"), dict) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": call}]
    return message


class ChatMessage(BodyObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Annotated[MessageCall, BeforeValidator(_wrapped)]] = Field([])
    tool_call_id: str | int | None = None
    tool: str | None = None
    tools: list[dict[str, Any]] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _updated(cls, given: object) -> object:
        return _in_todays_form(given)


class _Messages(BodyObject):
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] = Field([])


@dataclass(frozen=True)
class PastCall:
    """A tool call in the history. Arguments that are no JSON object stay text."""

    id: str | int | None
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
    tool_call_id: str | int | None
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
    continues: bool


def read_conversation(request: ChatRequest) -> Conversation:
    def mended(text: object) -> str:
        if (whole := mended_text(text)) != text:
            request.note(DAMAGED_TEXT)
        return whole

    given = {"messages": request.messages, "tools": request.tools}
    given = json_text.checked_copy(given, check=mended)
    checked = _Messages.read(given)
    if not (messages := checked.messages):
        raise InputError("The request has no messages; send at least one.")
    if (effort := request.effort) not in (*LEVELS, "off", None):
        raise InputError(f"The effort cannot be {effort!r:.60}; use {', '.join(LEVELS)} or off.")
    roles = [message.role for message in messages[-2:]]
    # Agents put a tool's image in a message of the user after its result.
    new = len(messages) - 1 if roles[-1] == "user" and roles[0] != "tool" else None
    if new is not None:
        json_text.checked_copy(request.messages[new])
    turns = [
        _turn(message, _in_todays_form(sent), f"messages[{n}]", n == new, request.note)
        for n, (message, sent) in enumerate(zip(messages, given["messages"], strict=True))
    ]
    _note_strays(turns, request.note)
    if request.continues and (turns[-1].role != "assistant" or turns[-1].calls):
        why = "only an assistant's text can be continued; end the messages with one."
        raise ParameterError("continue_final_message", why)
    rest = request.tool_choice, request.json_format, request.continues
    return Conversation(turns, checked.tools, effort, *rest)


def _turn(message: ChatMessage, sent: dict[str, Any], place: str, is_new: bool, note: Note) -> Turn:
    role = "system" if message.role == "developer" else message.role
    if message.tool_calls and role != "assistant":
        raise InputError(f"The {role} message {place} has tool_calls; give them to an assistant.")
    if message.tools and role != "system":
        raise InputError(f"The {role} message {place} has tools; put them in a system message.")
    thoughts = [part.given() for part in message.content if part.type in _THOUGHTS]
    reasonings = [message.reasoning_content, message.reasoning]
    reasonings += [part.get(part["type"]) or part.get("text") for part in thoughts]
    return Turn(
        role=role,
        parts=texts_of(message.content, f"{place}.content" if is_new else None, note),
        name=message.name or None,
        reasoning=next((text for text in reasonings if text and isinstance(text, str)), ""),
        calls=[_past_call(call, note) for call in message.tool_calls],
        tool=message.tool,
        tool_call_id=message.tool_call_id,
        tools=message.tools,
        fields=sent,
    )


def _past_call(call: MessageCall, note: Note) -> PastCall:
    name, given = call.function.name, call.function.arguments
    if not name:
        note(f"A past call names no tool, so it is shown as a call of {UNKNOWN_TOOL!r}.")
    value = once = _decoded(given)
    if not isinstance(once, dict):
        note("A past call's arguments are no JSON object, and are mended or passed on as text.")
        value = {} if once is None else _decoded(once)
    if not isinstance(value, dict):
        value = given if isinstance(given, str) else json_text.spaced(given)
    return PastCall(call.id, name or UNKNOWN_TOOL, value)


def _decoded(given: Any) -> Any:
    if isinstance(given, str):
        with contextlib.suppress(ValueError, InputError):
            return json_text.checked_copy(json_text.parse(given)) if given.strip() else {}
    return given


def _note_strays(turns: list[Turn], note: Note) -> None:
    waiting = 0
    for turn in turns:
        waiting = len(turn.calls) if turn.role == "assistant" else waiting - (turn.role == "tool")
        if waiting < 0:
            note("A tool's result answers no call in its history, and is passed on by itself.")
            return
