"""Granite's chat format: its template, which may leave past calls out, and its tool calls."""

from collections.abc import Collection, Sequence

from deltafin.client.text import grammar, json_text
from deltafin.client.text.calls.syntax import CONTROL, TAGS, Notation
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.grammar import TEXT_RULE, ReplyShape, json_rule, literal
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.turns import Fields, in_call_order

# The template asks for the control token, but the model often writes the tag in ordinary tokens.
_TAG = TAGS[0]


def write_calls(calls: Sequence[ToolCall], controls: Collection[str]) -> str:
    """Past calls, with the control token if it is on offer."""
    entries = (
        f'{{"name": {json_text.spaced(call.name)}, "arguments": {call.arguments}}}'
        for call in calls
    )
    return f"{CONTROL if CONTROL in controls else _TAG}[{', '.join(entries)}]"


class GraniteChat(TemplateChat):
    _NOTATION = Notation.MARKED

    def grammar(self, shape: ReplyShape) -> str:
        if not shape.calls:
            return super().grammar(shape)
        marker, tag = self._tokenizer.controls.get(CONTROL), literal(_TAG)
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
