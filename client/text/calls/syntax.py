"""Reads one call in any notation that a model writes as text, whatever markers are missing."""

import contextlib
import enum
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import regex

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.chat import ToolCall

CONTROL = "<|tool_call|>"
TAGS = "<tool_call>", "</tool_call>"
SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

_CONTROL, _TAG, _UNTAG, _SECTION, _UNSECTION, _BEGIN, _ARGUMENTS, _END = map(
    re.escape, (CONTROL, *TAGS, *SECTION, *CALL)
)
_ARGUMENT_KEYS = "arguments", "parameters", "args", "input"
_KEYS = {"name", "id", "type", *_ARGUMENT_KEYS}
_JSON = r"(?:\[\s*)?\{"
_ID = r"functions\.[\w.-]+:\d+"

# These need `regex`, which can tell that a text's end may yet become a match.
OPENING = regex.compile(
    rf"{_CONTROL}|{_TAG}|{_SECTION}|{_BEGIN}|<function=|{_ID}"
    rf'|{_JSON}\s*"(?:function|{"|".join(sorted(_KEYS))})"'
)
_HEAD = regex.compile(
    rf"\s*(?:(?:(?P<control>{_CONTROL})|(?P<tag>{_TAG}))?\s*"
    rf"(?:(?P<json>{_JSON})|<function=(?P<function>[^<>\n]+)>)"
    rf"|(?:{_SECTION}\s*)?(?:(?P<begin>{_BEGIN})\s*(?P<id>[^\s<{{]++)|(?P<id>{_ID}))"
    rf"\s*(?:(?P<arguments>{_ARGUMENTS})|(?P<json>\{{)))"
)
_TAIL = re.compile(
    rf"(?P<surplus>\s*[\]}}]+)?(?P<tag>\s*{_UNTAG})?(?P<end>\s*{_END})?(?:\s*{_UNSECTION})?"
)
_PARAMETER = regex.compile(
    rf"\s*(?:<parameter=(?P<key>[^>\n]+)>\n?|(?P<end></function>)|(?P<tag>{_UNTAG}))"
)
_VALUE_END = re.compile(rf"\n?</parameter>(?=\s*(?:<parameter=|</function>|{_UNTAG}|\Z))")
_NEXT_PARAMETER = re.compile(r"\n(?=<parameter=([^>\n]+)>)")
_NEXT_CALL = re.compile(rf"\n?(?=</function>\s*{_UNTAG}\s*(?:{_TAG}|<function=))")
_LAST_END = re.compile(rf"\n?(?=</function>\s*(?:{_UNTAG}\s*)?\Z)")
_BLANK = re.compile(r"\s*")
# What is left where the JSON decoder gives up on a literal, number or escape that is cut short.
_CUT_SHORT = re.compile(
    r"|t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}(?:\\u?[0-9a-fA-F]{0,4})?"
)


class Notation(enum.Flag):
    """Those that families are trained to write."""

    NONE = 0
    MARKED = enum.auto()
    """JSON after a marker."""
    TAGGED = enum.auto()
    """JSON or elements between two tags."""
    SECTION = enum.auto()
    """An id and JSON between control tokens."""
    BLOCK = enum.auto()
    """Any other, which a `CallBlock` describes."""


class WrittenCalls(NamedTuple):
    calls: list[ToolCall]
    end: int
    faultless_in: Notation


class CutShortError(Exception):
    """The text ends within what may be a call."""


def read_calls(text: str, start: int, tools: OfferedTools, is_last: bool) -> WrittenCalls | None:
    """Those under one marker. None if there are none at `start`, whatever may follow."""
    rest = text[after_blank(text, start) :]
    if any(closing.startswith(rest) for closing in (TAGS[1], CALL[2], SECTION[1])):
        if is_last:
            return None
        raise CutShortError
    if not (head := _HEAD.match(text, start, partial=True)):
        return None
    if head.partial:
        raise CutShortError
    at = head.start("json") if head["json"] else head.end()
    try:
        if head["function"]:
            call, end, is_exact = _elements(text, at, head["function"], tools, is_last)
            calls = [call]
        elif head["id"]:
            is_empty = text.startswith(CALL[2], after_blank(text, at))
            value, end, is_exact = ({}, at, True) if is_empty else _json(text, at, is_last)
            calls = [named_call(re.sub(r"^functions\.|:\d+$", "", head["id"]), value)]
        else:
            value, end, is_exact = _json(text, at, is_last)
            is_marked = bool(head["control"] or head["tag"])
            found = [_entry(each, is_marked) for each in _entries(value)]
            calls, is_exact = [c for c, _ in found], is_exact and all(ok for _, ok in found)
    except ValueError:
        return None
    tail, notations = _TAIL.match(text, end), Notation.NONE
    assert tail
    if is_exact and head["json"] and (head["control"] or head["tag"]):
        notations |= Notation.MARKED
    is_exact = is_exact and not tail["surplus"]
    if is_exact and head["tag"] and tail["tag"]:
        notations |= Notation.TAGGED
    if is_exact and head["begin"] and head["arguments"] and tail["end"]:
        notations |= Notation.SECTION
    return WrittenCalls(calls, tail.end(), notations)


def section_id(name: str, number: int) -> str:
    """As Kimi's models write it."""
    return f"functions.{name}:{number}"


def named_call(name: object, arguments: object) -> ToolCall:
    """From arguments that are an object or its JSON text. Anything else is a ValueError."""
    if isinstance(arguments, str):
        arguments = json_text.parse(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, json_text.spaced(arguments))


def forgiven(text: str) -> Any:
    """JSON whose strings may have raw line breaks. NaN or half a character is a ValueError."""
    try:
        return json_text.parse(json.dumps(json.loads(text, strict=False)))
    except RecursionError:
        raise ValueError("too deep") from None


def _entries(value: Any) -> Iterator[Any]:
    yield from value if isinstance(value, list) else [value]


def _entry(entry: Any, is_marked: bool) -> tuple[ToolCall, bool]:
    """A call from an object with a name and arguments, and whether it has the usual keys."""
    if not isinstance(entry, dict):
        raise ValueError("not a call")
    if is_marked and ("arguments" in entry or len(entry) == 1) and "name" in entry:
        return named_call(entry["name"], entry.get("arguments", {})), True
    if isinstance(inner := entry.get("function"), dict):
        entry = {key: value for key, value in entry.items() if key != "function"} | inner
    given = [entry[key] for key in _ARGUMENT_KEYS if key in entry]
    if len(given) != 1 or not entry.keys() <= _KEYS:
        raise ValueError("not a call")
    return named_call(entry.get("name"), given[0]), False


def _json(text: str, start: int, is_last: bool) -> tuple[Any, int, bool]:
    """The value, its end, and whether it is JSON as it stands."""
    start = after_blank(text, start)
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except RecursionError:
        raise ValueError("too deep") from None
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or _CUT_SHORT.fullmatch(text, error.pos)
        is_closed = TAGS[1].startswith(text[error.pos : error.pos + len(TAGS[1])])
        if (is_closed or is_last) and (mended := _with_brackets(text[start : error.pos])):
            return mended, error.pos, False
        if is_cut or (not is_last and CALL[2].startswith(text[error.pos :])):
            raise CutShortError from None
        raise
    with contextlib.suppress(ValueError):
        return json_text.parse(text[start:end]), end, True
    return forgiven(text[start:end]), end, False


def _with_brackets(text: str) -> Any:
    """Calls that lack only brackets outside their arguments."""
    for missing in ("}", "]", "}]") if text.rstrip().endswith("}") else ():
        with contextlib.suppress(ValueError):
            value = json_text.parse(text + missing)
            if all(_entry(each, is_marked=False) for each in _entries(value)):
                return value
    return None


def _elements(
    text: str, at: int, name: str, tools: OfferedTools, is_last: bool
) -> tuple[ToolCall, int, bool]:
    """Qwen3-Coder's notation, from after the function's name."""
    schema, given, is_exact = tools.schema(name), dict[str, Any](), True
    while found := _PARAMETER.match(text, at, partial=True):
        if found.partial and not (is_last and given and not found[0].strip()):
            raise CutShortError
        if not (key := found["key"]):
            is_ended = bool(found["end"])
            return named_call(name, given), found.end() if is_ended else at, is_exact and is_ended
        start = found.end()
        end, at = _value_end(text, start, schema.keys - {key, *given}, is_last)
        given[key] = schema.at(key).read(text[start:end])
        is_exact = is_exact and text.endswith("</parameter>", start, at)
    raise ValueError("not a call")


def _value_end(text: str, start: int, unseen: set[str], is_last: bool) -> tuple[int, int]:
    """Where a value ends, and where the next element starts. A value may spell any tag."""
    closing = _VALUE_END.search(text, start)
    limit = closing.start() if closing else len(text)
    if closing or is_last:
        # Or the next parameter, or the next call, would vanish into a value that lacks its end.
        ends = _NEXT_PARAMETER.finditer(text, start, limit)
        early = [
            next((e for e in ends if e[1] in unseen and not _follows(text, limit, e[1])), None),
            _NEXT_CALL.search(text, start, limit),
            None if closing else _LAST_END.search(text, start),
        ]
        if spans := [each.span() for each in early if each]:
            return min(spans)
    if not closing:
        raise CutShortError
    return closing.span()


def _follows(text: str, start: int, key: str) -> bool:
    """Whether the rest of the call has that parameter."""
    return f"<parameter={key}>" in text[start:].partition("</function>")[0]


def after_blank(text: str, start: int) -> int:
    blank = _BLANK.match(text, start)
    return blank.end() if blank else start
