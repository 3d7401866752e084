"""Qwen3's chat format. Its template tells whether a model thinks always, on request, or never."""

from functools import cached_property

from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.syntax import TAGS, Notation
from deltafin.client.text.chat import LEVELS, ChatRequest, Delta, ReplyParser, ToolCall
from deltafin.client.text.grammar import ReplyShape, reply_grammar
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.turns import Fields, in_call_order
from deltafin.tiers.errors import InputError, ModelError

THINK = ("<think>", "</think>")
_OPENING, _CLOSING = f"{THINK[0]}\n", f"\n{THINK[1]}\n\n"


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
        opening, closing = map(self.id_of, THINK)
        return _Parser(self._tokenizer, opening, closing, self.opens_thinking, answer)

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


class _Parser:
    """Reasoning between two tags, without the line ends that pad it, and then the answer."""

    def __init__(
        self, tokenizer: Tokenizer, opening: int, closing: int, is_open: bool, answer: ReplyParser
    ) -> None:
        self.tool_calls: list[ToolCall] = []
        self.thinking = True
        self._tokenizer, self._stream = tokenizer, tokenizer.stream()
        self._opening, self._closing, self._is_open = opening, closing, is_open
        self._answer = answer
        self._has_begun = False
        """Whether the present part has had more than line ends."""
        self._held = ""

    def push(self, token: int) -> Delta:
        if self.thinking and not self._is_open:
            self._is_open = self.thinking = token == self._opening
            if self.thinking:
                return Delta()
        if not self.thinking:
            return Delta(self._trimmed(self._answer.push(token).text))
        if token != self._closing:
            return self._reason(self._stream.push(token))
        last = self._reason(self._stream.flush())
        self.thinking = self._has_begun = False
        return last

    def finish(self, has_stopped: bool = True) -> Delta:
        if self.thinking:
            return self._reason(self._stream.flush())
        return Delta(self._trimmed(self._answer.finish().text))

    def end_thinking(self) -> list[int]:
        text = _CLOSING if self._is_open else _OPENING + _CLOSING
        return self._tokenizer.encode_markup(text) if self.thinking else []

    def _reason(self, text: str) -> Delta:
        text = self._held + self._trimmed(text)
        kept = text.rstrip("\n")
        self._held = text[len(kept) :]
        return Delta(reasoning=kept)

    def _trimmed(self, text: str) -> str:
        text = text if self._has_begun else text.lstrip("\n")
        self._has_begun |= bool(text)
        return text
