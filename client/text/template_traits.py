"""Finds out what a chat template does, by having it render small conversations."""

import itertools
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.reader import CallReader
from deltafin.client.text.calls.styles import CallStyle, call_styles
from deltafin.client.text.chat import LEVELS, ChatRequest, ToolCall
from deltafin.client.text.reasoning import HEADED, ThinkMarkers
from deltafin.client.text.template import Template
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.turns import Fields
from deltafin.tiers.errors import InputError, ModelError

_THINK_MARKERS = (
    ("<think>", "</think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<|channel>thought", "<channel|>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
)
EFFORT = "reasoning_effort"
# A variable, with its values for on and for off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    (EFFORT, "high", "none"),
    (EFFORT, "high", "no_think"),
)
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"

_QUESTION, _ANSWER, _THOUGHT, _RULE, _NAME = "Qq1", "Aa2", "Tt3", "Ss4", "ff5"
_USER = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}
_VALUE = "Vv7"
_GIVEN = {"kk6": _VALUE}
_SCHEMA = {"type": "object", "properties": {"kk6": {"type": "string", "description": "Dd"}}}
_FUNCTION = {"name": _NAME, "description": "Dd", "parameters": _SCHEMA | {"required": ["kk6"]}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ID = "call00000"
_RESULT = {"role": "tool", "name": _NAME, "content": "Rr8"}


@dataclass(frozen=True)
class PastCalls:
    """How a template writes the calls of a history."""

    style: CallStyle
    takes_text: bool
    """Whether it wants their arguments as JSON text."""
    after: str
    """What follows a call."""


class TemplateTraits:
    def __init__(self, plain: Template, with_tools: Template, tokenizer: Tokenizer) -> None:
        self._plain, self._with_tools, self._tokenizer = plain, with_tools, tokenizer
        self._source = plain.source + with_tools.source

    @cached_property
    def switch(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The variables that turn thinking on, and those that turn it off."""
        for name, on, off in _SWITCHES:
            if name in self._plain.names and (off is False or self._is_quoted(off)):
                prompts = {self._rendered([_USER], **{name: value}) for value in (on, off)}
                if len(prompts - {""}) == 2:
                    return {name: on}, {name: off}
        return {}, {}

    @cached_property
    def levels(self) -> dict[str, str]:
        """The template's word for each level of effort that it has."""
        found = {}
        for word in ("xhigh", *LEVELS) if EFFORT in self._plain.names else ():
            prompt = self._rendered([_USER], **self.switch[0] | {EFFORT: word})
            if prompt and (self._is_quoted(word) or (word in prompt and word in LEVELS[:3])):
                found["max" if word == "xhigh" else word] = word
        return found

    @cached_property
    def is_headed(self) -> bool:
        return "to=self" in self._source and set(HEADED[1:]) <= self._tokenizer.added.keys()

    @cached_property
    def markers(self) -> ThinkMarkers | None:
        """Those that the template names, or else the vocabulary, padded as the template pads."""
        named = [pair for pair in _THINK_MARKERS if any(each in self._source for each in pair)]
        known = [pair for pair in _THINK_MARKERS if pair[1] in self._tokenizer.added]
        if not (named or known):
            return None
        markers = ThinkMarkers(*(named or known)[0])
        opening, closing = re.escape(markers.opening), re.escape(markers.closing)
        turn = self._rendered([_USER, _REPLY | {self.reasoning_key: _THOUGHT}], **self.switch[0])
        if not (found := re.search(rf"(\s*){opening}(\s*){_THOUGHT}(\s*){closing}(\s*)", turn)):
            return markers
        # Blank space that the prompt ends with is not the reply's.
        lead = "" if self._prompt.endswith(found[1]) else found[1]
        return replace(markers, padding=(lead, found[2], found[3], found[4]))

    @cached_property
    def thinks(self) -> bool:
        if self.is_headed or not (markers := self.markers):
            return self.is_headed
        if self.switch[0] or self.levels or markers.is_open_in(self._prompt):
            return True
        # Some that never think would still write a last turn's reasoning, so that proves nothing.
        only_cuts = markers.closing in self._source and markers.opening not in self._source
        return only_cuts or markers.closing in self._rendered([_USER, _REPLY, _USER])

    def prompt_end(self, follows_result: bool) -> str:
        """A prompt with thinking on, for how it ends."""
        if follows_result and self.past_calls:
            return self._with_call(self.past_calls.takes_text, self.past_calls.style)
        return self._prompt

    @cached_property
    def reasoning_key(self) -> str:
        """The field of a message in which the template looks for reasoning."""
        for key in _REASONING_KEYS:
            if _THOUGHT in self._rendered([_USER, _REPLY | {key: _THOUGHT}], **self.switch[0]):
                return key
        return _REASONING_KEYS[0]

    @cached_property
    def keeps_reasoning(self) -> bool:
        turns = [_USER, _REPLY | {self.reasoning_key: _THOUGHT}, _USER]
        return _THOUGHT in self._rendered(turns, **self.switch[0])

    @cached_property
    def takes_system(self) -> bool:
        return _RULE in self._rendered([{"role": "system", "content": _RULE}, _USER])

    @cached_property
    def has_one_system(self) -> bool:
        """Whether a later one is refused, dropped or moved."""
        text = self._rendered([_USER, _REPLY, {"role": "system", "content": _RULE}, _USER])
        return self.takes_system and _RULE not in text.partition(_ANSWER)[2]

    @cached_property
    def past_calls(self) -> PastCalls | None:
        """With the first style that reads back what the template writes."""
        turns = self._with_call(False), self._with_call(True)
        for takes_text, style in itertools.product((False, True), call_styles().values()):
            if style.start in turns[takes_text]:
                turn = self._with_call(takes_text, style).partition(_QUESTION)[2]
                if (after := _after_call(turn, style)) and _RESULT["content"] in after:
                    return PastCalls(style.as_in(turn), takes_text, after)
        return None

    def call_style(self, declared: object) -> CallStyle | None:
        """`declared` is the checkpoint's `tool_parser_type`."""
        if self.past_calls:
            return self.past_calls.style
        if _VALUE in self._with_call(False):
            return None  # It writes calls that no style reads.
        styles = call_styles()
        if isinstance(declared, str) and declared in styles:
            return styles[declared]
        # It writes no past calls, so only its instructions or the vocabulary can tell.
        offer = self._rendered([_USER], _TOOLS)
        if styles["pythonic"].start in self._tokenizer.added:
            return styles["pythonic"]
        is_json = styles["json_tools"].start in offer and '"arguments"' in offer
        return styles["json_tools"] if is_json else None

    @cached_property
    def controls(self) -> set[str]:
        """The added tokens that are markup. Others, such as runs of spaces or HTML, are text."""
        ours = (self.markers.opening, self.markers.closing) if self.markers else ()
        return {
            token
            for token in self._tokenizer.added
            if re.fullmatch(r"(?s)[^\w\s].*\w.*[^\w\s]", token)
            and (token in self._source or token in ours or re.search("[|\uff5c]", token))
        } | self._tokenizer.controls.keys()

    @cached_property
    def stops(self) -> set[str]:
        """The control tokens with which the template ends an answer, and a turn of calls."""
        endings = [self._rendered([_USER, _REPLY, _USER]).partition(_ANSWER)[2]]
        if self.past_calls and not self.is_headed:
            endings.append(self.past_calls.after)
        pairs = itertools.product(endings, self.controls)
        return {token for ending, token in pairs if ending.lstrip().startswith(token)}

    @cached_property
    def _prompt(self) -> str:
        return self._rendered([_USER], **self.switch[0])

    def _with_call(self, takes_text: bool, style: CallStyle | None = None) -> str:
        id_ = style.id_of(_NAME, 0) if style and style.id_of else _ID
        function = {"name": _NAME, "arguments": json_text.spaced(_GIVEN) if takes_text else _GIVEN}
        call = {"id": id_, "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._rendered(
            [_USER, calling, _RESULT | {"tool_call_id": id_}], _TOOLS, **self.switch[0]
        )

    def _rendered(
        self, turns: list[Fields], tools: list[Fields] | None = None, /, **given: Any
    ) -> str:
        """Empty if it is refused."""
        try:
            return (self._with_tools if tools else self._plain).render(turns, tools or [], **given)
        except (InputError, ModelError):
            return ""

    def _is_quoted(self, word: object) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source


def _after_call(turn: str, style: CallStyle) -> str | None:
    """What follows the call in it, if this style reads that call."""
    _, start, rest = turn.partition(style.start)
    if not start:
        return None
    # Without an end marker, a call ends with its brackets.
    closed = re.search(re.escape(style.end) or _VALUE + r"\W*?\}[^<\[]*", rest)
    if not closed:
        return None
    tools = OfferedTools(ChatRequest([], _TOOLS, is_guided=True))
    reader = CallReader(tools, style.notation, keeps_blank=False, block=style.block)
    text = reader.feed(start + rest[: closed.end()]) + reader.finish(has_stopped=True)
    is_read = reader.calls == [ToolCall(_NAME, json_text.spaced(_GIVEN))] and not text
    return rest[closed.end() :] if is_read else None
