"""Reads a request's body, and holds what all three kinds of body have in common."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from deltafin.client.server.errors import ApiError, invalid, unsupported
from deltafin.client.server.limits import MOST_DEPTH, MOST_VALUES
from deltafin.client.text import json_text

Effort = Literal["none", "off", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256)]


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class BodyObject(BaseModel):
    """Any object in a body. Null means absent, and a field that is not known does no harm."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    def unknown(self, place: str) -> Iterator[str]:
        return (f"{place}.{name}" for name in self.model_extra or {})

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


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
            why = f"this server reads only text, not {part.type!r:.40}; remove the part."
            raise unsupported(f"{place}[{index}]", why)
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise invalid(f"{place}[{index}].text", "it is missing; send a string.")
        parts.append({"type": "text", "text": text})
    return parts


class Schema(BodyObject):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool | None = None


class Body(BodyObject):
    model: str | None = None
    stream: bool = False
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    refused: ClassVar[dict[str, str]] = {"moderation": "there is none here; leave it out."}
    """Fields that cannot be honoured unless they are empty, each with the reason."""
    flat: ClassVar[frozenset[str]] = frozenset()
    """Fields that may hold any number of values, since their own checks end at the first fault."""
    harmless: ClassVar[frozenset[str]] = frozenset(
        (
            *("user", "metadata", "client_metadata", "safety_identifier", "service_tier"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
            "stream_options",
        )
    )
    """Fields that would change no answer anywhere."""

    def without_effect(self) -> Iterator[str]:
        for name, value in (self.model_extra or {}).items():
            is_idle = name in self.refused or (name == "store" and not value)
            if name not in self.harmless and not is_idle:
                yield name
        if "temperature" not in self.model_fields_set:
            yield from ["top_p without a temperature"] * (self.top_p != 1)
            yield from ["seed without a temperature"] * (self.seed is not None)


Kind = TypeVar("Kind", bound=Body)


def read_body(data: bytes, kind: type[Kind]) -> Kind:
    try:
        value = json_text.parse(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(f"The body is not JSON in UTF-8 ({error}): send one object.") from None
    if not isinstance(value, dict):
        raise ApiError("The body is not a JSON object: send one.")
    room = MOST_VALUES
    for name, field in value.items():
        if name not in kind.flat:
            room -= _count_values(name[:100], field, room)
        if field and name in kind.refused:
            raise unsupported(name, kind.refused[name])
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        is_missing = fault["type"] == "missing"
        place = _place(value, fault["loc"], is_missing)
        code = "missing_required_parameter" if is_missing else "invalid_value"
        raise ApiError(f"{place}: {fault['msg']}.", place, code) from None


def _count_values(place: str, value: object, most: int) -> int:
    """Refuses a field that has more than `most`, or that nests too deep."""
    level, count = [value], 1
    for _ in range(MOST_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        count += sum(map(len, holders))
        if count > most:
            raise invalid(place, f"the body has more than {MOST_VALUES:,} values; send fewer.")
        if not holders:
            return count
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise invalid(place, f"it nests more than {MOST_DEPTH} levels deep; flatten it.")


def _place(value: Any, steps: tuple[int | str, ...], is_missing: bool) -> str:
    """As `messages[0].content`, without the names of a union's branches that pydantic adds."""
    place = ""
    for number, step in enumerate(steps, start=1):
        if isinstance(value, list) and isinstance(step, int):
            place, value = f"{place}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and number == len(steps))):
            place, value = f"{place}.{step!s:.100}", value.get(step)
    return place.removeprefix(".")
