"""Granite's chat format: its template, which may leave past calls out, and its tool calls."""

from deltafin.client.text import json_text
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.granite_calls import GraniteCallReader, write_calls
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, Tools
from deltafin.client.text.turns import Fields, in_call_order


class GraniteChat(TemplateChat):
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
