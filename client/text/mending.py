"""Mends the faults of a history, which a client sends again on every turn if it is refused."""

import contextlib
from collections.abc import Callable
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.image_parts import IMAGES, count_images
from deltafin.client.text.tokenizers.utf8 import mended_text
from deltafin.tiers.errors import InputError

UNKNOWN_TOOL = "unknown"
DAMAGED_TEXT = "A request has damaged text, and U+FFFD stands for what is no character."
TEXTS = "text", "input_text", "output_text", "reasoning_text", "refusal"
THOUGHTS = "thinking", "reasoning", "redacted_thinking"
_MEDIA = *IMAGES, "input_audio", "file", "input_file", "video_url"
_ROLES = {"function": "tool", "model": "assistant"}

Note = Callable[[str], None]


def mended_copy(value: object, note: Note) -> Any:
    """In JSON's own types, and without lone surrogates."""

    def mended(text: object) -> str:
        if (whole := mended_text(text)) != text:
            note(DAMAGED_TEXT)
        return whole

    return json_text.checked_copy(value, check=mended)


def as_parts(content: object) -> object:
    parts = [content] if isinstance(content, str | dict) else content
    if not isinstance(parts, list):
        return parts
    return [
        {"type": "text", "text": each} if isinstance(each, str) else each
        for each in parts
        if each is not None
    ]


def as_result(given: object) -> object:
    """A tool's result may be any JSON value."""
    parts: Any = given if isinstance(given, list) else as_parts([given])
    if parts and all(map(_is_part, parts)):
        return parts
    if count_images(parts):  # Its base64 must never become text.
        return as_parts([p if _is_part(p) else json_text.spaced(p) for p in parts])
    return as_parts(json_text.spaced(given)) if given not in ([], None) else []


def _is_part(given: object) -> bool:
    kind = isinstance(given, dict) and given.get("type")
    is_text = isinstance(given, dict) and isinstance(given.get("text"), str)
    return kind in _MEDIA or (kind in TEXTS and is_text)


def left_out(kind: str, note: Note) -> str:
    """What the model reads in the place of a part that is not text."""
    note(f"A part of the type {kind!r:.40} is left out of a history, since only text is read.")
    return f"[A part of the type {kind:.40} was left out here, since only text can be read.]"


def as_function_call(call: object) -> object:
    """Of a custom tool's call, or of one that lacks its wrapper."""
    if not isinstance(call, dict) or call.get("function") is not None:
        return call
    if isinstance(custom := call.get("custom"), dict):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        return call | {"function": function}
    return call | {"function": call}


def in_todays_form(given: Any) -> Any:
    """Of a message with an older role or call, or with content that is not text."""
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str):
        return given
    message = given | {"role": _ROLES.get(role, role)}
    if message["role"] == "tool" and message.get("content") is not None:
        message["content"] = as_result(message["content"])
    if message["role"] == "assistant" and isinstance(message.get("content"), int | float):
        message["content"] = json_text.spaced(message["content"])
    if isinstance(calls := message.get("tool_calls"), list) or not calls:
        message["tool_calls"] = [call for call in calls or () if call is not None]
    if isinstance(call := message.get("function_call"), dict) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": call}]
    return message


def mended_name(name: str, note: Note) -> str:
    if not name:
        note(f"A past call names no tool, so it is shown as a call of {UNKNOWN_TOOL!r}.")
    return name or UNKNOWN_TOOL


def mended_arguments(given: Any, note: Note) -> dict[str, Any] | str:
    """Text, if no object can be made of them."""
    value = once = _decoded(given)
    if not isinstance(once, dict):
        note("A past call's arguments are no JSON object, and are mended or passed on as text.")
        value = {} if once is None else _decoded(once)
    if isinstance(value, dict):
        return value
    return given if isinstance(given, str) else json_text.spaced(given)


def _decoded(given: Any) -> Any:
    if isinstance(given, str):
        with contextlib.suppress(ValueError, InputError):
            return json_text.checked_copy(json_text.parse(given)) if given.strip() else {}
    return given
