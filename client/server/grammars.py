"""Each family's reply as a grammar in llguidance's Lark, for JSON and for calls that must be."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from deltafin.client.text.chat import ChatFormat
from deltafin.client.text.formats.harmony import HarmonyChat
from deltafin.client.text.formats.k3 import K3Chat
from deltafin.client.text.formats.k3_markup import Markup, escape
from deltafin.client.text.formats.kimi_linear import CALL, SECTION, KimiLinearChat
from deltafin.client.text.formats.qwen3 import TAGS, THINK, Qwen3Chat
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.tokenizers.base import Tokenizer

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
CallForm = Callable[[str, str], str]
"""One call's rule, from the tool's name and the rule for its arguments."""


def grammar_of(chat: ChatFormat, tokenizer: Tokenizer) -> Grammar:
    if isinstance(chat, K3Chat):
        return partial(k3_grammar, chat.markup)
    if isinstance(chat, Qwen3Chat):
        return partial(qwen3_grammar, chat)
    if isinstance(chat, KimiLinearChat):
        return partial(kimi_linear_grammar, chat)
    if isinstance(chat, HarmonyChat):
        return partial(harmony_grammar, chat)
    # It also serves the families that make no calls.
    return partial(granite_grammar, tokenizer.controls.get("<|tool_call|>"))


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
        rules += _call_rules(shape, _json_call)
    return "\n".join([f"start: {start}", *rules])


def qwen3_grammar(chat: Qwen3Chat, shape: Shape) -> str:
    """Calls are JSON, also for Qwen3-Coder, since no schema can be kept to in its own form."""
    thinking, calls = "", ""
    if shape.thinks:
        opening, closing = _tokens(chat, *THINK)
        thinking = f'{"" if chat.opens_thinking else opening} TEXT {closing} "\\n\\n"'
    if shape.calls:
        opening, closing = _tokens(chat, *TAGS)
        one = f'{opening} "\\n" call "\\n" {closing}'
        calls = one + f' ("\\n" {one})*' * shape.is_parallel
    return _grammar(shape, thinking, "", calls, _json_call)


def kimi_linear_grammar(chat: TemplateChat, shape: Shape) -> str:
    def call(name: str, arguments: str) -> str:
        begin, middle, end = _tokens(chat, *CALL)
        return f"{begin} {_literal(f'functions.{name}:')} /[0-9]{{1,4}}/ {middle} {arguments} {end}"

    calls = f" call{'+' * shape.is_parallel} ".join(_tokens(chat, *SECTION)) if shape.calls else ""
    return _grammar(shape, "", "", calls, call)


def harmony_grammar(chat: TemplateChat, shape: Shape) -> str:
    """A call ends the reply, so there is at most one."""
    names = ("start", "end", "channel", "constrain", "message")
    start, end, channel, constrain, message = _tokens(chat, *(f"<|{name}|>" for name in names))

    def call(name: str, arguments: str) -> str:
        header = _literal(f"commentary to=functions.{name} ")
        return f'{channel} {header} {constrain} "json" {message} {arguments}'

    thinking = f'({channel} "analysis" {message} TEXT {end} {start} "assistant")?' * shape.thinks
    final = f'{channel} "final" {message}'
    return _grammar(shape, thinking, final, "call", call, has_preamble=False)


def _grammar(
    shape: Shape, thinking: str, lead: str, calls: str, call: CallForm, has_preamble: bool = True
) -> str:
    """Thinking, then calls or an answer that `lead` opens. Free text may come before calls."""
    rules, replies = [_TEXT], []
    if not shape.must_call:
        replies.append(f"{lead} {'TEXT' if shape.schema is None else 'answer'}")
    if shape.schema is not None:
        rules.append(json_rule("answer", shape.schema))
    if shape.calls:
        is_free = has_preamble and shape.schema is None and not shape.must_call
        replies.append("TEXT " * is_free + calls)
        rules += _call_rules(shape, call)
    return "\n".join([f"start: {thinking} ({' | '.join(replies)})", *rules])


def _call_rules(shape: Shape, form: CallForm) -> list[str]:
    named = {f"arguments_{index}": call for index, call in enumerate(shape.calls)}
    forms = " | ".join(form(call.name, rule) for rule, call in named.items())
    return [f"call: {forms}", *(json_rule(rule, call.schema) for rule, call in named.items())]


def _json_call(name: str, arguments: str) -> str:
    head = _literal(f'{{"name": {json.dumps(name)}, "arguments": ')
    return f'{head} {arguments} "}}"'


def _tokens(chat: TemplateChat, *markers: str) -> list[str]:
    return [f"<[{chat.id_of(marker)}]>" for marker in markers]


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
