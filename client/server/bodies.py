"""Reads a request's body, and holds what the bodies of all routes have in common."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field, PrivateAttr

from deltafin.client.requests.spec import Options, RequestSpec
from deltafin.client.server.errors import ApiError
from deltafin.client.server.limits import LONGEST_STOP, MOST_DEPTH, MOST_VALUES
from deltafin.client.text import json_text
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.client.text.mending import DAMAGED_TEXT

Effort = Literal["none", "off", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]

# Escaped backslashes and whole pairs match too, so that no part of them is taken for a lone half.
_SURROGATE = re.compile(
    r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


class Query(BodyObject):
    """The body of any route."""

    model: str | None = None

    refused: ClassVar[dict[str, str]] = {"moderation": "there is none here; leave it out."}
    """Fields that cannot be honoured unless they are empty, each with the reason."""
    flat: ClassVar[frozenset[str]] = frozenset()
    """Fields that may hold any number of values, since their own checks end at the first fault."""

    _notes: list[str] = PrivateAttr([])

    @property
    def notes(self) -> list[str]:
        """What was mended in it, for the log."""
        return self._notes


class Body(Query):
    """Of a route that generates."""

    stream: bool = False
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    source: ClassVar[str]
    """The field that holds the messages or the prompts."""
    harmless: ClassVar[frozenset[str]] = frozenset(
        (
            *("user", "metadata", "client_metadata", "safety_identifier", "service_tier"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
            *("stream_options", "cache_prompt", "keep_alive"),
        )
    )
    """Fields that would change no answer anywhere."""

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1

    @abstractmethod
    def specs(self) -> list[RequestSpec]:
        """One for each prompt."""

    def options(self, max_new: int | None, logprobs: int | None) -> Options:
        """Greedy requests that differ only in how they would sample are the same request."""
        options = Options(max_new, None, self.temperature, logprobs=logprobs)
        if not self.temperature:
            return options
        return replace(
            options, top_p=self.top_p, top_k=self.top_k, min_p=self.min_p, seed=self.seed
        )

    def without_effect(self) -> Iterator[str]:
        for name, value in (self.model_extra or {}).items():
            is_idle = name in self.refused or (name == "store" and not value)
            if name not in self.harmless and not is_idle:
                yield name
        if "temperature" not in self.model_fields_set:
            yield from ["top_p without a temperature"] * (self.top_p != 1)
            yield from ["top_k without a temperature"] * (self.top_k > 0)
            yield from ["min_p without a temperature"] * bool(self.min_p)
            yield from ["seed without a temperature"] * (self.seed is not None)


Kind = TypeVar("Kind", bound=Query)


def read_body(data: bytes, kind: type[Kind]) -> Kind:
    # A tool's output that a client cut in mid-character stays in its history for good.
    # It is mended before the JSON is parsed, since the parser refuses a lone surrogate.
    text = data.decode("utf-8-sig", "replace")
    text = _SURROGATE.sub(lambda found: "\ufffd" if found[1] else found[0], text)
    try:
        value = json_text.parse(text)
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
    body = kind.read(value)
    if text.count("\ufffd") > data.count("\ufffd".encode()):
        body.notes.append(DAMAGED_TEXT)
    return body


def _count_values(place: str, value: object, most: int) -> int:
    """Refuses a field that has more than `most`, or that nests too deep."""
    level, count = [value], 1
    for _ in range(MOST_DEPTH + 1):
        holders = [each for each in level if isinstance(each, dict | list)]
        count += sum(map(len, holders))
        if count > most:
            why = f"the body has more than {MOST_VALUES:,} values; send fewer."
            raise ParameterError(place, why)
        if not holders:
            return count
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise ParameterError(place, f"it nests more than {MOST_DEPTH} levels deep; flatten it.")
