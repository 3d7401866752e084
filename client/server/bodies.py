"""Reads a request's body, and holds what the bodies of all routes have in common."""

import codecs
import contextlib
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field, PrivateAttr

from deltafin.client.requests.spec import Options, RequestSpec
from deltafin.client.server.errors import ApiError
from deltafin.client.server.limits import LONGEST_STOP, MOST_BESIDE_IMAGES, MOST_DEPTH, MOST_VALUES
from deltafin.client.text import json_text
from deltafin.client.text.image_parts import IMAGES
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.client.text.mending import DAMAGED_TEXT
from deltafin.tiers.sizes import MIB, format_size

Effort = Literal["none", "off", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]

# Escaped backslashes and whole pairs match too, so that no part of them is taken for a lone half.
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)
_REPLACEMENT = "\ufffd".encode()
# With the backslashes of writers that escape slashes and plus signs, or break lines.
_BASE64 = re.compile(rb'(?:;base64,|"data": ?")[\w+/=%\\-]{1000,}+')
_IMAGE_PART = re.compile(rf'"type"\s*:\s*"(?:{"|".join(IMAGES)})"'.encode())


class Query(BodyObject):
    """The body of any route."""

    model: str | None = None

    refused: ClassVar[dict[str, str]] = {"moderation": "there is none here; leave it out."}
    """Fields that cannot be honoured unless they are empty, each with the reason."""
    flat: ClassVar[frozenset[str]] = frozenset()
    """Fields that may hold any number of values, since their own checks end at the first fault."""

    _notes: list[str] = PrivateAttr([])
    _has_images: bool = PrivateAttr(False)

    @property
    def notes(self) -> list[str]:
        """What was mended in it, for the log and the reply."""
        return self._notes

    @property
    def has_images(self) -> bool:
        """Whether anything in it has the type of an image's part."""
        return self._has_images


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


def read_body(data: bytes | bytearray, kind: type[Kind]) -> Kind:
    _check_beside_images(data)
    try:
        value, is_damaged = _parsed(data)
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
    body._has_images = bool(_IMAGE_PART.search(data))
    if is_damaged:
        body.notes.append(DAMAGED_TEXT)
    return body


def _check_beside_images(data: bytes | bytearray) -> None:
    room = MOST_BESIDE_IMAGES
    if len(data) <= room:
        return
    for found in _BASE64.finditer(data):
        if found.start() > room:
            break
        room += found.end() - found.start()
    if len(data) > room:
        size = format_size(MOST_BESIDE_IMAGES)
        message = f"Beside its images, the body has more than {size}: shorten the conversation."
        raise ApiError(message, code="request_too_large", status=413)


def _parsed(data: bytes | bytearray) -> tuple[object, bool]:
    """Its value, and whether its text had to be mended."""
    with contextlib.suppress(ValueError):
        return json_text.parse(data), False
    # A tool's output that a client cut in mid-character stays in its history for good, and the
    # parser refuses it. In blocks, since one emoji makes a string four bytes a character.
    blocks = (bytes(data[start : start + MIB]) for start in range(0, len(data), MIB))
    whole = b"".join(text.encode() for text in codecs.iterdecode(blocks, "utf-8-sig", "replace"))
    whole = _SURROGATE.sub(lambda found: _REPLACEMENT if found[1] else found[0], whole)
    return json_text.parse(whole), whole.count(_REPLACEMENT) > data.count(_REPLACEMENT)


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
