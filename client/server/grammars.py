"""Each family's reply as a grammar in llguidance's Lark, for JSON and for calls that must be."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deltafin.client.text.k3_markup import Markup, escape

# A model that is free to write blank space may write nothing else, and each token is dear.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TEXT = r"TEXT: /(?s:.*)/"


class Call(NamedTuple):
    name: str
    schema: dict[str, Any]
    """Of the arguments."""
    is_strict: bool


class Shape(NamedTuple):
    """What a reply may be."""

    schema: dict[str, Any] | None
    """Of its text. None is free text."""
    calls: Sequence[Call] = ()
    must_call: bool = False
    is_parallel: bool = True
    thinks: bool = False


Grammar = Callable[[Shape], str]


def json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def granite_grammar(marker: int | None, shape: Shape) -> str:
    """`marker` is the control token that opens calls, where the vocabulary has one."""
    rules, tag = [_TEXT], _literal("<tool_call>")
    opening = tag if marker is None else f"(<[{marker}]> | {tag})"
    if not shape.calls:
        start = "answer"
    elif shape.must_call:
        start = f"{opening} calls"
    elif shape.schema is not None:
        start = f"answer | {opening} calls"
    else:
        start = "TEXT | tagged calls" + ("" if marker is None else f" | TEXT <[{marker}]> calls")
        rules.append(f"tagged[lazy]: TEXT {tag}")
    if shape.schema is not None:
        rules.append(json_rule("answer", shape.schema))
    if shape.calls:
        rules.append('calls: "[" call' + ' (", " call)*' * shape.is_parallel + ' "]"')
        forms = []
        for index, call in enumerate(shape.calls):
            head = _literal(f'{{"name": {json.dumps(call.name)}, "arguments": ')
            forms.append(f'{head} arguments_{index} "}}"')
            rules.append(json_rule(f"arguments_{index}", call.schema))
        rules.append(f"call: {' | '.join(forms)}")
    return "\n".join([f"start: {start}", *rules])


def k3_grammar(markup: Markup, shape: Shape) -> str:
    def opening(text: str, rest: str = "") -> str:
        return f"<[{markup.open}]> {_literal(text)} {rest} <[{markup.sep}]>"

    def closing(tag: str) -> str:
        return f"<[{markup.close}]> {_literal(tag)} <[{markup.sep}]>"

    rules, end = [_TEXT], closing("response")
    if shape.schema is not None:
        rules.append(json_rule("answer", shape.schema))
    if shape.must_call:
        reply = f"{end} calls"
    elif shape.schema is None:
        reply = f"TEXT {end}" + " calls?" * bool(shape.calls)
    else:
        reply = f"answer {end}" + f" | {end} calls" * bool(shape.calls)
    if shape.calls:
        forms = []
        for index, call in enumerate(shape.calls):
            body = "argument*"
            if call.is_strict:
                # The one form of a call in which a schema can be kept to as a whole.
                whole = opening('json type="object"')
                body = f"{whole} arguments_{index} {closing('json')}"
                rules.append(json_rule(f"arguments_{index}", call.schema))
            head = opening(f'call tool="{escape(call.name)}" index="', "INDEX")
            forms.append(f"{head} {body} {closing('call')}")
        argument = opening('argument key="', "KEY_AND_TYPE")
        rules += [
            f"calls: {opening('tools')} call{'+' * shape.is_parallel} {closing('tools')}",
            f"call: {' | '.join(forms)}",
            f"argument: {argument} TEXT {closing('argument')}",
            r'INDEX: /[1-9][0-9]{0,3}"/',
            r'KEY_AND_TYPE: /[^"]+" type="(string|number|boolean|null|object|array)"/',
        ]
    thinking = f"TEXT {closing('think')} {opening('response')}" * shape.thinks
    return "\n".join([f"start: {thinking} ({reply}) {closing('message')}", *rules])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
