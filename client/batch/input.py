"""Reads a file of requests, one JSON object a line, in our own words or in OpenAI's."""

import codecs
import difflib
import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import xxhash

from deltafin.client.requests.openai_fields import PenaltyFields, chat_spec, text_spec
from deltafin.client.requests.spec import RAW_MAX_NEW, RequestSpec
from deltafin.client.requests.thinking import EFFORTS
from deltafin.client.text import json_text
from deltafin.client.text.image_parts import count_in_messages
from deltafin.tiers.errors import InputError
from deltafin.tiers.system.files import decode_text

_CHAT_FIELDS = "messages", "effort", "think_budget", "tools", "tool_choice", "response_format"
_CHAT_EXTRAS = "parallel_tool_calls", "continue_final_message", "chat_template_kwargs"
_SAMPLING = "temperature", "top_p", "top_k", "min_p", "seed", *PenaltyFields.model_fields
_OPTIONS = "max_new", "stop", "logprobs", *_SAMPLING
_REQUEST_FIELDS = *_CHAT_FIELDS, *_CHAT_EXTRAS, *_OPTIONS
_KNOWN = *_REQUEST_FIELDS, "prompt", "id", "top_logprobs"
_SYNONYMS = {
    "custom_id": "id",
    "max_tokens": "max_new",
    "max_completion_tokens": "max_new",
    "reasoning_effort": "effort",
}


@dataclass
class BatchLine:
    number: int
    key: str
    """The same wherever the request stands in the file, and however it is spaced."""
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    def spec(self, defaults: dict[str, Any]) -> RequestSpec:
        fields = defaults | self.fields
        if "prompt" not in fields:
            return chat_spec(**{name: fields[name] for name in _REQUEST_FIELDS if name in fields})
        options = {name: fields[name] for name in _OPTIONS if name in fields}
        return text_spec(fields["prompt"], **{"max_new": RAW_MAX_NEW} | options)


def read_lines(data: bytes, name: str) -> tuple[list[BatchLine], list[str]]:
    """The requests, and a warning for each field that has no effect."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode_text(data, name).encode()
    _refuse_plain_json(data, name)
    lines, strays, seen = [], dict[str, int](), Counter[str]()
    for number, raw in enumerate(data.splitlines(), start=1):
        line, identity = BatchLine(number, ""), raw
        try:
            if not (text := decode_text(raw, "The line").strip()):
                continue
            value = _parse(text)
            identity = json.dumps(value, sort_keys=True).encode()
            line.fields = _fields(value)
            _check(line.fields)
        except InputError as error:
            line.problem = str(error)
        # A request that stands twice is answered twice.
        digest = _digest(line, identity)
        seen[digest] += 1
        line.key = f"{digest}-{seen[digest]}"
        lines.append(line)
        strays = {stray: number for stray in line.fields if stray not in _KNOWN} | strays
    return lines, [_stray(stray, number) for stray, number in strays.items()]


def _refuse_plain_json(data: bytes, name: str) -> None:
    """Each of its lines would get an error of its own, and an inner object might be answered."""
    first, newline, rest = data.removeprefix(codecs.BOM_UTF8).strip().partition(b"\n")
    is_array = first.startswith(b"[")
    if not (is_array or (rest and not first.rstrip().endswith(b"}"))):
        return
    try:
        json_text.parse(first + newline + rest)
    except ValueError:
        return
    what, query = ("array", "'.[]'") if is_array else ("value on several lines", ".")
    raise InputError(f"{name} is one JSON {what}: write an object a line, as `jq -c {query}` does.")


def _digest(line: BatchLine, identity: bytes) -> str:
    """Results store it, so that of text must stay. An image's must be cryptographic."""
    if count_in_messages(line.fields.get("messages")):
        return hashlib.sha256(identity).hexdigest()
    return xxhash.xxh3_64_hexdigest(identity)


def _parse(text: str) -> dict[str, Any]:
    try:
        value = json_text.parse(text)
    except ValueError as error:
        raise InputError(f"The line is not JSON ({error}): write one object a line.") from None
    if not isinstance(value, dict):
        raise InputError('The line is not an object: write one like {"prompt": "Once"}.')
    return value


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    if isinstance(body := value.get("body"), dict):
        value = {k: v for k, v in value.items() if k not in ("body", "method", "url")} | body
    fields: dict[str, Any] = {}
    for given, content in value.items():
        if content is not None:
            name = _SYNONYMS.get(given, given)
            if given == "reasoning_effort" and isinstance(content, str):
                content = EFFORTS.get(content, content)
            if fields.setdefault(name, content) != content:
                raise InputError(f"The line sets {name} twice, once as {given}: keep one.")
    for name in ("max_new", "think_budget", "seed", "top_k", "top_logprobs"):
        # Data frames write whole numbers so, in a column that has gaps.
        if isinstance(number := fields.get(name), float) and number.is_integer():
            fields[name] = int(number)
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if fields.get("logprobs") is True or "top_logprobs" in fields:
        fields["logprobs"] = fields.get("top_logprobs", 0)
    return fields


def _check(fields: dict[str, Any]) -> None:
    if ("messages" in fields) == ("prompt" in fields):
        raise InputError("The line needs either messages or a prompt: give one of the two.")
    misplaced = [name for name in _CHAT_FIELDS if name in fields]
    if "prompt" in fields and misplaced:
        raise InputError(f"A raw prompt cannot have {misplaced[0]}: send messages instead.")


def _stray(name: str, number: int) -> str:
    close = difflib.get_close_matches(name.lower(), [*_KNOWN, *_SYNONYMS], n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    hint = " --model chooses the model." if name == "model" else hint
    return f"The field {name!r:.60}, first in line {number}, has no effect.{hint}"
