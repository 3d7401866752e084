"""Qwen3's tool calls: a JSON object between two tags, or Qwen3-Coder's elements."""

import contextlib
import re
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.call_reader import json_call, named_call
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.template_chat import Tools

TAGS = ("<tool_call>", "</tool_call>")

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
# The template prints past arguments as Python does, and the model follows it.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def parse_call(tools: Tools, text: str) -> list[ToolCall]:
    if not (function := _FUNCTION.fullmatch(text)):
        return [json_call(json_text.parse(text))]
    name, body = function.groups()
    if _PARAMETER.sub("", body).strip() or "</tool_call>\n<tool_call>" in body:
        raise ValueError("not one call")
    given = {key: _value(raw, _schema(tools, name, key)) for key, raw in _PARAMETER.findall(body)}
    return [named_call(name, given)]


def _schema(tools: Tools, name: str, key: str) -> Any:
    for tool in tools:
        with contextlib.suppress(LookupError, TypeError):
            if (function := tool.get("function", tool))["name"] == name:
                return function["parameters"]["properties"][key]
    return None


def _value(raw: str, schema: Any) -> Any:
    """Elements have no quotes, so only the schema tells the string "7" from the number."""
    types = _types(schema)
    try:
        value = json_text.parse(_CONSTANTS.get(raw, raw))
    except ValueError:
        return raw
    if "string" not in types:
        return value
    names = {dict: "object", list: "array", bool: "boolean", type(None): "null", float: "number"}
    fitting = {"integer", "number"} if type(value) is int else {names.get(type(value))}
    return value if fitting & types else raw


def _types(schema: Any) -> set[str]:
    if isinstance(schema, list):
        return set().union(*map(_types, schema))
    if isinstance(schema, dict):
        is_words = isinstance(words := schema.get("enum"), list) and str in map(type, words)
        keys = ("type", "anyOf", "oneOf")
        return _types([*(schema.get(key) for key in keys), "string" if is_words else None])
    return {schema} if isinstance(schema, str) else set()
