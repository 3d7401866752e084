"""The chat format of families that come with a Jinja template."""

from functools import cached_property
from pathlib import Path
from typing import Any

from deltafin.client.text import json_text
from deltafin.client.text.call_syntax import CallReader, CallSyntax
from deltafin.client.text.chat import ChatRequest, Delta, ReplyParser, ToolCall
from deltafin.client.text.conversation import Conversation, Message, read_conversation
from deltafin.client.text.disguise import Disguise
from deltafin.client.text.granite_calls import GraniteCalls
from deltafin.client.text.json_tokenizer import JsonTokenizer
from deltafin.client.text.template import Template, load_template
from deltafin.client.text.tokenizer import TextStream, Tokenizer
from deltafin.tiers.errors import InputError


class TemplateChat:
    """Reads no file until the first chat, so a model without a template can still complete text."""

    thinks: bool = False

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, syntax: CallSyntax | None = None
    ) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._syntax: CallSyntax = syntax or GraniteCalls()
        self._templates: dict[bool, Template] = {}

    def encode(self, request: ChatRequest) -> list[int]:
        conversation = read_conversation(request)
        # A template cannot forbid calls, but a model that sees no tools makes none.
        tools = conversation.tools if conversation.tool_choice != "none" else []
        template = self._template(bool(tools))
        _check_options(conversation)
        if tools and not template.renders_tools:
            raise InputError("This model's chat template has no place for tools; leave them out.")
        disguise = self._disguise
        messages = [self._fields(message, template) for message in conversation.messages]
        try:
            text = template.render(messages, disguise.hide(tools) or None)
        except InputError as error:
            raise InputError(disguise.reveal(str(error))) from error
        if disguise.is_in(text):
            return self._encoder.encode_pieces(disguise.pieces(text))
        return self._encoder.encode_markup(text)

    def parser(self, request: ChatRequest) -> ReplyParser:
        may_call = request.tools and request.tool_choice != "none"
        return _TextParser(self._tokenizer.stream(), self._syntax.reader() if may_call else None)

    @cached_property
    def _encoder(self) -> JsonTokenizer:
        if isinstance(self._tokenizer, JsonTokenizer):
            return self._tokenizer
        return JsonTokenizer(self._folder)

    @cached_property
    def _disguise(self) -> Disguise:
        return Disguise(self._encoder.controls)

    def _template(self, with_tools: bool) -> Template:
        if with_tools not in self._templates:
            self._templates[with_tools] = load_template(self._folder, with_tools)
        return self._templates[with_tools]

    def _fields(self, message: Message, template: Template) -> dict[str, Any]:
        """The message as templates expect it: content a string, arguments an object."""
        # Joined before they are hidden, since a spelling may span two parts.
        content = "".join(message.parts)
        fields: dict[str, Any] = message.fields | {"role": message.role, "content": content}
        calls = fields.pop("tool_calls", None)
        if calls:
            fields["tool_calls"] = [
                sent | {"function": {"name": call.name, "arguments": call.arguments}}
                for sent, call in zip(calls, message.calls, strict=True)
            ]
        hidden: dict[str, Any] = self._disguise.hide(fields)
        if calls and not template.renders_calls:
            functions = (call["function"] for call in hidden["tool_calls"])
            hidden["content"] += self._syntax.write(
                [ToolCall(each["name"], json_text.spaced(each["arguments"])) for each in functions],
                self._encoder.controls,
            )
        return hidden


def _check_options(conversation: Conversation) -> None:
    if conversation.effort not in (None, "off"):
        raise InputError(
            f"This model does not think, so effort cannot be {conversation.effort!r}; "
            "leave it out or use off."
        )
    if conversation.tool_choice == "required":
        raise InputError("This model cannot be made to call a tool; use tool_choice auto or none.")
    if conversation.response_type != "text":
        raise InputError(
            "This model has no JSON mode; leave out response_format and ask for JSON in a message."
        )
    if any(message.tools for message in conversation.messages):
        raise InputError(
            "This model cannot take tools in a system message; put them in the request's tools."
        )


class _TextParser:
    """A reply without reasoning: text, and calls if there is a reader for them."""

    def __init__(self, stream: TextStream, reader: CallReader | None) -> None:
        self.tool_calls: list[ToolCall] = []
        self._stream = stream
        self._reader = reader

    @property
    def thinking(self) -> bool:
        return False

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
