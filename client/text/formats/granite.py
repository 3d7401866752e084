"""Granite's chat format: its template, which may leave past calls out, and its tool calls."""

import json
import re
from collections.abc import Collection, Sequence

from deltafin.client.text import grammar, json_text
from deltafin.client.text.call_reader import json_call
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.grammar import TEXT_RULE, ReplyShape, json_rule, literal
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, Tools
from deltafin.client.text.turns import Fields, in_call_order

# The template asks for the control token, but the model often writes the tag in ordinary tokens.
_CONTROL, _TAG = _MARKERS = ("<|tool_call|>", "<tool_call>")
_CLOSING = "</tool_call>"
_MARKER = re.compile("|".join(map(re.escape, _MARKERS)))
_START = re.compile(r"\s*(?:\[\s*)?(?:\{|\Z)")
# What is left where the JSON decoder gives up on a literal, number or escape that is cut short.
_CUT_SHORT = re.compile(
    r"|t|tr|tru|f|fa|fal|fals|n|nu|nul|-|\.|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}(?:\\u?[0-9a-fA-F]{0,4})?"
)


def write_calls(calls: Sequence[ToolCall], controls: Collection[str]) -> str:
    """Past calls, with the control token if it is on offer."""
    entries = (
        f'{{"name": {json_text.spaced(call.name)}, "arguments": {call.arguments}}}'
        for call in calls
    )
    return f"{_CONTROL if _CONTROL in controls else _TAG}[{', '.join(entries)}]"


class GraniteCallReader:
    """Holds text back only while it could still be a call."""

    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._held = ""
        self._after_call = False

    def feed(self, text: str) -> str:
        self._held += text
        return self._scan(final=False)

    def finish(self) -> str:
        return self._scan(final=True)

    def _scan(self, final: bool) -> str:
        text = ""
        while True:
            if self._after_call:
                # A closing tag and blank space belong to the call, unless words follow.
                rest = self._held.lstrip()
                if rest.startswith(_CLOSING):
                    self._held = rest.removeprefix(_CLOSING)
                    continue
                if not rest or (not final and _CLOSING.startswith(rest)):
                    return text
            marker = _MARKER.search(self._held)
            if marker is None:
                return text + self._release(len(self._held) if final else _undecided(self._held))
            text += self._release(marker.start())
            start = self._held.index(marker[0]) + len(marker[0])
            calls, length = _read_calls(self._held[start:])
            if calls:
                self.calls += calls
                self._held, self._after_call = self._held[start + length :], True
            elif calls is None and not final:
                return text
            else:
                self._after_call = False
                text += self._release(start)

    def _release(self, length: int) -> str:
        if self._after_call and not self._held[:length].strip():
            return ""
        text, self._held, self._after_call = self._held[:length], self._held[length:], False
        return text


def _undecided(text: str) -> int:
    """Where the beginning of a marker ends the text, or else its length."""
    start = text.rfind("<")
    if start >= 0 and any(marker.startswith(text[start:]) for marker in _MARKERS):
        return start
    return len(text)


def _read_calls(text: str) -> tuple[list[ToolCall] | None, int]:
    """The calls that open the text and their length: none if it has none, None if it yet may."""
    if not _START.match(text):
        return [], 0
    start = len(text) - len(text.lstrip())
    try:
        _, end = json.JSONDecoder().raw_decode(text, start)
        value = json_text.parse(text[start:end])
        return [json_call(entry) for entry in (value if isinstance(value, list) else [value])], end
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string") or _CUT_SHORT.fullmatch(text, error.pos):
            return None, 0
        return [], 0
    except (ValueError, RecursionError):
        return [], 0


class GraniteChat(TemplateChat):
    def grammar(self, shape: ReplyShape) -> str:
        if not shape.calls:
            return super().grammar(shape)
        marker, tag = self._tokenizer.controls.get(_CONTROL), literal(_TAG)
        opening = tag if marker is None else f"(<[{marker}]> | {tag})"
        rules = [TEXT_RULE] + ([] if shape.schema is None else [json_rule("answer", shape.schema)])
        if shape.must_call:
            start = f"{opening} calls"
        elif shape.schema is not None:
            start = f"answer | {opening} calls"
        else:
            marked = "" if marker is None else f" | TEXT <[{marker}]> calls"
            start = f"TEXT | tagged calls{marked}"
            rules.append(f"tagged[lazy]: TEXT {tag}")
        rules.append('calls: "[" call' + ' (", " call)*' * shape.is_parallel + ' "]"')
        rules += grammar.call_rules(shape, grammar.json_call_rule)
        return "\n".join([f"start: {start}", *rules])

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        for message in () if template.renders_calls else messages:
            if functions := [call["function"] for call in message.get("tool_calls", ())]:
                calls = [ToolCall(f["name"], json_text.spaced(f["arguments"])) for f in functions]
                message["content"] += write_calls(calls, self._tokenizer.controls)
        return template.render(in_call_order(messages), tools)

    def _reader(self, tools: Tools) -> GraniteCallReader:
        return GraniteCallReader()
