"""The parts from which chat formats write their replies' grammars, in llguidance's Lark."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A model that is free to write blank space may write nothing else, and each token is dear.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
TEXT_RULE = r"TEXT: /(?s:.*)/"


class CallShape(NamedTuple):
    name: str
    schema: dict[str, Any]
    """Of the arguments."""
    is_strict: bool


class ReplyShape(NamedTuple):
    """What a reply may be."""

    schema: dict[str, Any] | None
    """Of its text. None is free text."""
    calls: Sequence[CallShape] = ()
    must_call: bool = False
    is_parallel: bool = True
    thinks: bool = False
    follows_result: bool = False
    """The last message is a tool's result, after which some templates open no reasoning."""


CallForm = Callable[[str, str], str]
"""One call's rule, from the tool's name and the rule for its arguments."""


def json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def json_call_rule(name: str, arguments: str) -> str:
    head = literal(f'{{"name": {json.dumps(name)}, "arguments": ')
    return f'{head} {arguments} "}}"'


def reply_grammar(
    shape: ReplyShape,
    thinking: str = "",
    lead: str = "",
    calls: str = "",
    call: CallForm = json_call_rule,
    has_preamble: bool = True,
) -> str:
    """Thinking, then calls or an answer that `lead` opens. Free text may come before calls."""
    rules, replies = [TEXT_RULE], []
    if not shape.must_call:
        replies.append(f"{lead} {'TEXT' if shape.schema is None else 'answer'}")
    if shape.schema is not None:
        rules.append(json_rule("answer", shape.schema))
    if shape.calls:
        is_free = has_preamble and shape.schema is None and not shape.must_call
        replies.append("TEXT " * is_free + calls)
        rules += call_rules(shape, call)
    return "\n".join([f"start: {thinking} ({' | '.join(replies)})", *rules])


def call_rules(shape: ReplyShape, form: CallForm) -> list[str]:
    named = {f"arguments_{index}": call for index, call in enumerate(shape.calls)}
    forms = " | ".join(form(call.name, rule) for rule, call in named.items())
    return [f"call: {forms}", *(json_rule(rule, call.schema) for rule, call in named.items())]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
