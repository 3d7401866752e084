"""The chat format of families that come with a Jinja template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.call_reader import CallReader
from deltafin.client.text.chat import ChatRequest, Delta, ReplyParser, ToolCall
from deltafin.client.text.control_escape import ControlEscape
from deltafin.client.text.conversation import Conversation, Turn, read_conversation
from deltafin.client.text.grammar import ReplyShape, reply_grammar
from deltafin.client.text.template import Template, load_template
from deltafin.client.text.tokenizers.base import TextStream, Tokenizer
from deltafin.client.text.tokenizers.files import malformed
from deltafin.client.text.turns import Fields, with_one_system
from deltafin.tiers.errors import InputError

Tools = Sequence[Mapping[str, Any]]


class TemplateChat:
    """For a model that neither thinks nor calls tools. The other families extend it.

    It reads no file until the first chat, so a model without a template can still complete text.
    """

    keeps_reasoning = False
    _STOPS: tuple[str, ...] = ()

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._templates: dict[bool, Template] = {}

    @property
    def thinks(self) -> bool:
        return False

    @property
    def stop_ids(self) -> frozenset[int]:
        added = self._tokenizer.added
        return frozenset(added[name] for name in self._STOPS if name in added)

    def nearest_effort(self, effort: str) -> str | None:
        return effort

    def encode(self, request: ChatRequest) -> list[int]:
        conversation = read_conversation(request)
        # A template cannot forbid calls, but a model that sees no tools makes none.
        tools = conversation.tools if conversation.tool_choice != "none" else []
        template = self._template(bool(tools))
        self._check(conversation, tools)
        if tools and not template.renders_tools:
            raise InputError("This model's chat template has no place for tools; leave them out.")
        turns = [_fields(message) for message in conversation.messages]
        if wanted := conversation.json_format:
            # The grammar sees to it, but a model that knows the schema fills it in better.
            hint = f" It must match this schema: {json_text.spaced(wanted.schema)}"
            hint = "Answer in JSON only." + hint * bool(wanted.schema)
            turns.append({"role": "system", "content": hint})
        escape = self._escape
        messages = [escape.hide(turn) for turn in turns]
        try:
            text = self._render(template, messages, escape.hide(tools), conversation.effort)
        except InputError as error:
            raise InputError(escape.reveal(str(error))) from error
        if escape.is_in(text):
            return self._tokenizer.encode_pieces(escape.pieces(text))
        return self._tokenizer.encode_markup(text)

    def parser(self, request: ChatRequest) -> ReplyParser:
        tools = offered(request)
        return TextParser(self._tokenizer.stream(), self._reader(tools) if tools else None)

    def grammar(self, shape: ReplyShape) -> str:
        return reply_grammar(shape)

    def id_of(self, marker: str) -> int:
        """The token of one of the format's markers."""
        if marker not in self._tokenizer.added:
            raise malformed(self._folder, f"its tokenizer lacks the marker {marker}")
        return self._tokenizer.added[marker]

    def _terminals(self, *markers: str) -> list[str]:
        """The markers as a grammar names them."""
        return [f"<[{self.id_of(marker)}]>" for marker in markers]

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        """The prompt as text."""
        return template.render(messages, tools)

    def _reader(self, tools: Tools) -> CallReader | None:
        """For one reply. None if the family's calls cannot be read."""
        return None

    @property
    def _takes_tools(self) -> bool:
        return self._reader(()) is not None

    @cached_property
    def _escape(self) -> ControlEscape:
        return ControlEscape(self._tokenizer.controls)

    def _template(self, with_tools: bool) -> Template:
        if with_tools not in self._templates:
            self._templates[with_tools] = load_template(self._folder, with_tools)
        return self._templates[with_tools]

    def _check(self, conversation: Conversation, tools: Tools) -> None:
        messages = conversation.messages
        # A template that knows no tools would drop these turns without a word.
        has_calls = any(message.calls or message.role == "tool" for message in messages)
        if (tools or has_calls) and not self._takes_tools:
            raise InputError(
                "Tool calls are not supported for this model's family; "
                "leave out the tools, and the calls and their results."
            )
        if conversation.effort not in (None, "off") and not self.thinks:
            raise InputError(
                f"This model does not think, so effort cannot be {conversation.effort!r}; "
                "leave it out or use off."
            )
        if any(message.tools for message in messages):
            raise InputError(
                "This model cannot take tools in a system message; put them in the request's tools."
            )


class OneSystemChat(TemplateChat):
    """For a template that takes a system message only as the first, or not at all."""

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        turns = with_one_system(messages)
        try:
            return template.render(turns, tools)
        except InputError:
            if [turn["role"] for turn in turns[:2]] != ["system", "user"]:
                raise
        # Where Mixtral's later templates put it.
        system, first, *rest = turns
        first = first | {"content": f"{system['content']}\n\n{first['content']}"}
        return template.render([first, *rest], tools)


def offered(request: ChatRequest) -> Tools:
    return (request.tools or ()) if request.tool_choice != "none" else ()


def _fields(message: Turn) -> Fields:
    """The message as templates expect it: content a string, arguments an object."""
    # Joined before they are hidden, since a spelling may span two parts.
    fields: Fields = message.fields | {"role": message.role, "content": "".join(message.parts)}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [
            sent | {"function": {"name": call.name, "arguments": call.arguments}}
            for sent, call in zip(calls, message.calls, strict=True)
        ]
    return fields


class TextParser:
    """A reply without reasoning: text, and calls if there is a reader for them."""

    thinking = False

    def __init__(self, stream: TextStream, reader: CallReader | None = None) -> None:
        self.tool_calls: list[ToolCall] = []
        self._stream = stream
        self._reader = reader

    def push(self, token: int) -> Delta:
        text = self._stream.push(token)
        return Delta(self._reader.feed(text) if self._reader else text)

    def finish(self) -> Delta:
        text = self._stream.flush()
        if self._reader:
            text = self._reader.feed(text) + self._reader.finish()
            self.tool_calls = self._reader.calls
        return Delta(text)

    def end_thinking(self) -> list[int]:
        return []
