"""Kimi Linear's chat format: its template, and tool calls in a section of control tokens."""

import itertools
import re

from deltafin.client.text.call_reader import TaggedReader, named_call
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.grammar import ReplyShape, literal, reply_grammar
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, Tools
from deltafin.client.text.turns import Fields, answered

SECTION = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
CALL = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")

_BEGIN, _ARGUMENTS, _END = map(re.escape, CALL)
_CALL = re.compile(
    rf"\s*{_BEGIN}\s*(?:functions\.)?([^\s<]+?)(?::\d+)?\s*{_ARGUMENTS}(.*?){_END}", re.DOTALL
)


class KimiLinearChat(TemplateChat):
    _STOPS = ("<|im_end|>",)

    def grammar(self, shape: ReplyShape) -> str:
        def call(name: str, arguments: str) -> str:
            begin, middle, end = self._terminals(*CALL)
            header = literal(f"functions.{name}:")
            return f"{begin} {header} /[0-9]{{1,4}}/ {middle} {arguments} {end}"

        section = self._terminals(*SECTION) if shape.calls else []
        calls = f" call{'+' * shape.is_parallel} ".join(section)
        return reply_grammar(shape, calls=calls, call=call)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        # The template writes a call's id and not its name, which the model expects in the id.
        results, numbers = answered(messages), itertools.count()
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["id"] = f"functions.{call['function']['name']}:{next(numbers)}"
        for place, call in results.items():
            messages[place]["tool_call_id"] = call["id"]
        return template.render(messages, tools)

    def _reader(self, tools: Tools) -> TaggedReader:
        return TaggedReader(*SECTION, _parse)


def _parse(section: str) -> list[ToolCall]:
    if not section or _CALL.sub("", section):
        raise ValueError("not calls")
    return [named_call(name, given.strip() or {}) for name, given in _CALL.findall(section)]
