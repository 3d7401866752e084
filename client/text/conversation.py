"""Checks a chat's messages, and gives them the typed shape that chat formats work from."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from deltafin.client.text import json_text
from deltafin.client.text.chat import ChatRequest, JsonFormat, ToolChoice, check_effort
from deltafin.client.text.image_parts import ShownImage
from deltafin.client.text.json_objects import BodyObject, ParameterError
from deltafin.client.text.mending import (
    THOUGHTS,
    Note,
    in_todays_form,
    mended_arguments,
    mended_copy,
    mended_name,
)
from deltafin.client.text.messages import ChatMessage, MessageCall, content_of, first_fault
from deltafin.tiers.errors import InputError


class _Messages(BodyObject):
    messages: list[ChatMessage]
    tools: list[dict[str, Any]] = Field([])


@dataclass(frozen=True)
class PastCall:
    """A tool call in the history. Arguments that are no JSON object stay text."""

    id: str | int | None
    name: str
    arguments: dict[str, Any] | str
    sent: Any
    """The arguments before they were mended."""


@dataclass(frozen=True)
class ChatTurn:
    """One turn. `fields` is all that was sent, since a template may read any of it."""

    role: str
    content: list[str | ShownImage]
    name: str | None
    reasoning: str
    calls: list[PastCall]
    tool: str | None
    tool_call_id: str | int | None
    tools: list[dict[str, Any]]
    fields: dict[str, Any]

    @property
    def parts(self) -> list[str]:
        """Its texts. Only an `ImageChat` is ever given more."""
        return [part for part in self.content if isinstance(part, str)]

    @property
    def images(self) -> list[ShownImage]:
        return [part for part in self.content if isinstance(part, ShownImage)]


@dataclass(frozen=True)
class CheckedChat:
    """A request that is valid for some family, though perhaps not for every one."""

    messages: list[ChatTurn]
    tools: list[dict[str, Any]]
    effort: str | None
    tool_choice: ToolChoice
    json_format: JsonFormat | None
    continues: bool


def read_conversation(request: ChatRequest) -> CheckedChat:
    given = mended_copy({"messages": request.messages, "tools": request.tools}, request.note)
    if isinstance(given["messages"], list):
        given["messages"] = list(map(in_todays_form, given["messages"]))
    checked = _Messages.read(given)
    if not (messages := checked.messages):
        raise InputError("The request has no messages; send at least one.")
    check_effort(request.effort)
    _check_new_message(messages, request)
    turns = [
        _turn(message, sent, f"messages[{n}]", request.note)
        for n, (message, sent) in enumerate(zip(messages, given["messages"], strict=True))
    ]
    _note_strays(turns, request.note)
    if request.continues and (turns[-1].role != "assistant" or turns[-1].calls):
        why = "only an assistant's text can be continued; end the messages with one."
        raise ParameterError("continue_final_message", why)
    rest = request.tool_choice, request.json_format, request.continues
    return CheckedChat(turns, checked.tools, request.effort, *rest)


def new_message_index(count: int, continues: bool) -> int:
    """Of the message that the reply answers: the last, or the one before a prefill."""
    return max(0, count - 1 - continues)


def _check_new_message(messages: list[ChatMessage], request: ChatRequest) -> None:
    """Only the user's new message is refused for a fault, since it can still be sent otherwise."""
    last = new_message_index(len(messages), request.continues)
    roles = [message.role for message in messages[: last + 1][-2:]]
    # Agents put a tool's image in a message of the user after its result.
    if roles[-1] != "user" or roles[0] == "tool":
        return
    json_text.checked_copy(request.messages[last])
    place = f"messages[{last}].content"
    if fault := request.last_fault or first_fault(messages[last].content, place):
        raise fault


def _turn(message: ChatMessage, sent: dict[str, Any], place: str, note: Note) -> ChatTurn:
    role = "system" if message.role == "developer" else message.role
    if message.tool_calls and role != "assistant":
        raise InputError(f"The {role} message {place} has tool_calls; give them to an assistant.")
    if message.tools and role != "system":
        raise InputError(f"The {role} message {place} has tools; put them in a system message.")
    thoughts = [part.given() for part in message.content if part.type in THOUGHTS]
    reasonings = [message.reasoning_content, message.reasoning]
    reasonings += [part.get(part["type"]) or part.get("text") for part in thoughts]
    return ChatTurn(
        role=role,
        content=content_of(message.content, note),
        name=message.name or None,
        reasoning=next((text for text in reasonings if text and isinstance(text, str)), ""),
        calls=[_past_call(call, note) for call in message.tool_calls],
        tool=message.tool,
        tool_call_id=message.tool_call_id,
        tools=message.tools,
        fields=sent,
    )


def _past_call(call: MessageCall, note: Note) -> PastCall:
    name, arguments = call.function.name, call.function.arguments
    return PastCall(call.id, mended_name(name, note), mended_arguments(arguments, note), arguments)


def _note_strays(turns: list[ChatTurn], note: Note) -> None:
    waiting = 0
    for turn in turns:
        waiting = len(turn.calls) if turn.role == "assistant" else waiting - (turn.role == "tool")
        if waiting < 0:
            note("A tool's result answers no call in its history, and is passed on by itself.")
            return
