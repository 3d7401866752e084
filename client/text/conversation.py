"""Checks OpenAI-style messages, and gives them the one typed shape that chat formats work from."""

from dataclasses import dataclass
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.chat import LEVELS, ChatRequest, JsonFormat, ToolChoice
from deltafin.tiers.errors import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EFFORTS = (*LEVELS, "off")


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
    messages = [
        _message(fields, f"messages[{index}]")
        for index, fields in enumerate(
            _objects(json_text.checked_copy(request.messages), "messages")
        )
    ]
    if not messages:
        raise InputError("The request has no messages; send at least one.")
    tools = _objects(json_text.checked_copy(request.tools), "tools")
    effort = None if request.effort is None else _one_of(request.effort, _EFFORTS, "effort")
    return Conversation(messages, tools, effort, request.tool_choice, request.json_format)


def _message(fields: dict[str, Any], place: str) -> Turn:
    role = _one_of(fields.get("role"), _ROLES, f"{place}.role")
    role = "system" if role == "developer" else role
    calls = _objects(fields.get("tool_calls"), f"{place}.tool_calls")
    if calls and role != "assistant":
        raise InputError(f"The {role} message {place} has tool_calls; give them to an assistant.")
    tools = _objects(fields.get("tools"), f"{place}.tools")
    if tools and role != "system":
        raise InputError(f"The {role} message {place} has tools; put them in a system message.")
    reasoning = _string(fields, "reasoning_content", place) or _string(fields, "reasoning", place)
    return Turn(
        role=role,
        parts=_parts(fields.get("content"), f"{place}.content"),
        name=_string(fields, "name", place),
        reasoning=reasoning or "",
        calls=[_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)],
        tool=_string(fields, "tool", place),
        tool_call_id=_string(fields, "tool_call_id", place),
        tools=tools,
        fields=fields,
    )


def _parts(content: object, place: str) -> list[str]:
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _wrong(place, "a string or a list of text parts")
    for index, part in enumerate(_objects(content, place)):
        if part.get("type") != "text":
            raise InputError(
                f"The part {place}[{index}] has type {part.get('type')!r}, "
                "and only text is supported; remove it or send it as text."
            )
        if not isinstance(part.get("text"), str):
            raise _wrong(f"{place}[{index}].text", "a string")
    return [part["text"] for part in content]


def _call(call: dict[str, Any], place: str) -> PastCall:
    function = call.get("function", call)
    if not isinstance(function, dict) or not (name := _string(function, "name", place)):
        raise InputError(f"The call {place} names no function; set its function.name.")
    return PastCall(_string(call, "id", place), name, _arguments(function.get("arguments"), place))


def _arguments(value: object, place: str) -> dict[str, Any] | str:
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if isinstance(value, str):
        text = value
        try:
            value = json_text.parse(text)
        except ValueError:
            return text
        value = json_text.checked_copy(value)
    if not isinstance(value, dict):
        raise _wrong(f"{place}.function.arguments", "a JSON object")
    return value


def _objects(value: object, place: str) -> list[dict[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise _wrong(place, "a list of objects")
    return value


def _string(fields: dict[str, Any], key: str, place: str) -> str | None:
    value = fields.get(key)
    if value is None or isinstance(value, str):
        return value or None
    raise _wrong(f"{place}.{key}", "a string")


def _one_of(value: object, allowed: tuple[str, ...], place: str) -> str:
    if isinstance(value, str) and value in allowed:
        return value
    choices = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
    raise InputError(f"The request's {place} cannot be {value!r:.60}; use {choices}.")


def _wrong(place: str, expected: str) -> InputError:
    return InputError(f"The request's {place} has the wrong type; send {expected}.")
