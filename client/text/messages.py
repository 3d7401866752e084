"""The JSON shape of OpenAI-style messages, and what their content holds."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deltafin.client.text.image_parts import IMAGES, ShownImage
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.client.text.mending import (
    TEXTS,
    THOUGHTS,
    Note,
    as_function_call,
    as_parts,
    as_result,
    in_todays_form,
    left_out,
)


class ContentPart(BodyObject):
    type: str = Field("text", examples=["text"])
    text: str | None = None
    refusal: str | None = None
    image_url: Any = Field(None, examples=[{"url": "data:image/png;base64,..."}])
    image: Any = None


Content = Annotated[
    list[ContentPart],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[ContentPart]),
]
ToolResult = Annotated[Content, BeforeValidator(as_result, json_schema_input_type=Any)]


class Called(BodyObject):
    name: str = ""
    """Of any length, since the model may have written it, or a namespace may precede it."""
    arguments: Any = ""


class MessageCall(BodyObject):
    id: str | int | None = None
    function: Called


class ChatMessage(BodyObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Annotated[MessageCall, BeforeValidator(as_function_call)]] = Field([])
    tool_call_id: str | int | None = None
    tool: str | None = None
    tools: list[dict[str, Any]] = Field([])


SentMessage = Annotated[ChatMessage, BeforeValidator(in_todays_form)]


def not_text(place: str, kind: str) -> ParameterError:
    return unsupported(place, f"a part of the type {kind!r:.40} cannot be read; send it as text.")


def first_fault(content: list[ContentPart], place: str) -> ParameterError | None:
    """Of the first part that cannot be read. Images have their own checks."""
    for index, part in enumerate(content):
        if part.type in IMAGES:
            continue
        if part.type not in TEXTS:
            return not_text(f"{place}[{index}]", part.type)
        if _text(part) is None:
            return ParameterError(f"{place}[{index}].text", "it is missing; send a string.")
    return None


def content_of(content: list[ContentPart], note: Note) -> list[str | ShownImage]:
    """Without its reasoning, and with a sentence for each part that cannot be read."""
    return [
        part.image if isinstance(part.image, ShownImage) else text_of(part, note)
        for part in content
        if part.type not in THOUGHTS
    ]


def text_of(part: ContentPart, note: Note) -> str:
    return _text(part) or "" if part.type in TEXTS else left_out(part.type, note)


def _text(part: ContentPart) -> str | None:
    return part.refusal if part.type == "refusal" else part.text
