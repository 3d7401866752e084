"""Qwen3's chat format. Its template tells whether a model thinks always, on request, or never."""

from functools import cached_property

from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.syntax import TAGS, Notation
from deltafin.client.text.chat import LEVELS, ChatRequest, ReplyParser
from deltafin.client.text.grammar import ReplyShape, reply_grammar
from deltafin.client.text.reasoning import ReasoningParser, ThinkMarkers
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.turns import Fields, in_call_order
from deltafin.tiers.errors import InputError, ModelError

THINK = ("<think>", "</think>")
_MARKERS = ThinkMarkers(*THINK)
_OPENING, _CLOSING = _MARKERS.beginning, _MARKERS.ending


class Qwen3Chat(TemplateChat):
    _STOPS = ("<|im_end|>",)
    _NOTATION = Notation.TAGGED

    @cached_property
    def thinks(self) -> bool:
        return self.opens_thinking or self._prompt(False).endswith(f"{THINK[1]}\n\n")

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the prompt ends inside the reasoning."""
        return self._prompt(True).endswith(_OPENING)

    def nearest_effort(self, effort: str) -> str | None:
        return None if self.thinks and effort in LEVELS else effort

    def _parser(self, request: ChatRequest, tools: OfferedTools) -> ReplyParser:
        answer = super()._parser(request, tools)
        if not self.thinks or request.effort == "off" or request.continues:
            return answer
        self._terminals(*THINK)  # Refuses a tokenizer that lacks them.
        return ReasoningParser(self._tokenizer, _MARKERS, answer, self.opens_thinking)

    def grammar(self, shape: ReplyShape) -> str:
        """Calls are JSON, also for Qwen3-Coder, since no schema can be kept to in its own form."""
        thinking, calls = "", ""
        if shape.thinks:
            opening, closing = self._terminals(*THINK)
            thinking = f'{"" if self.opens_thinking else opening} TEXT {closing} "\\n\\n"'
        if shape.calls:
            opening, closing = self._terminals(*TAGS)
            one = f'{opening} "\\n" call "\\n" {closing}'
            calls = one + f' ("\\n" {one})*' * shape.is_parallel
        return reply_grammar(shape, thinking, calls=calls)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        text = template.render(in_call_order(messages), tools, enable_thinking=effort != "off")
        return text + _CLOSING if effort == "off" and text.endswith(_OPENING) else text

    def _prompt(self, is_thinking: bool) -> str:
        messages = [{"role": "user", "content": "Hello"}]
        try:
            return self._template(False).render(messages, [], enable_thinking=is_thinking)
        except (InputError, ModelError):
            return ""  # The first chat says why.
