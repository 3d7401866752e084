"""Kimi Linear's chat format: its template, and tool calls in a section of control tokens."""

from deltafin.client.text.calls.syntax import CALL, SECTION, Notation, section_id
from deltafin.client.text.grammar import ReplyShape, literal, reply_grammar
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.turns import Fields, with_ids


class KimiLinearChat(TemplateChat):
    _STOPS = ("<|im_end|>",)
    _NOTATION = Notation.SECTION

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
        return template.render(with_ids(messages, section_id), tools)
