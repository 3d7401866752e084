"""The chat format of families that come with a Jinja template."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.reader import with_calls
from deltafin.client.text.calls.syntax import Notation
from deltafin.client.text.chat import ChatRequest, Delta, ReplyParser, ToolCall
from deltafin.client.text.control_escape import ControlEscape, new_secret
from deltafin.client.text.conversation import ChatTurn, CheckedChat, read_conversation
from deltafin.client.text.grammar import ReplyShape, reply_grammar
from deltafin.client.text.template import Template, load_template
from deltafin.client.text.tokenizers.base import TextStream, Tokenizer
from deltafin.client.text.tokenizers.files import malformed
from deltafin.client.text.turns import (
    Fields,
    has_calls,
    rearrangements,
    with_one_system,
    without_calls,
)
from deltafin.tiers.errors import InputError


class TemplateChat:
    """For a model that neither thinks nor calls tools. The other families extend it.

    It reads no file until the first chat, so a model without a template can still complete text.
    """

    keeps_reasoning = has_one_system = False
    _NOTATION: Notation | None = None
    """Of its calls in the text. None if they cannot be read."""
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
        text = self._hidden_prompt(request)
        if self._escape.is_in(text):
            return self._guarded.encode_pieces(self._escape.pieces(text))
        return self._tokenizer.encode_markup(text)

    def _hidden_prompt(self, request: ChatRequest) -> str:
        """As text, in which only the template's own control tokens are spelled."""
        conversation = read_conversation(request)
        # A template cannot forbid calls, but a model that sees no tools makes none.
        tools = conversation.tools if conversation.tool_choice != "none" else []
        variables = self._escape.hide(json_text.checked_copy(request.variables))
        template = self._template(bool(tools)).having(variables, request.opens_reply)
        self._check(conversation, tools)
        if tools and not self._has_place_for_tools(template):
            raise InputError("This model's chat template has no place for tools; leave them out.")
        turns = self._turns([_fields(message) for message in conversation.messages], request)
        # The template decides how the last message begins, and is cut off where its text ends.
        end = new_secret()
        if conversation.continues:
            turns[-1]["content"] += end
        if wanted := conversation.json_format:
            # The grammar sees to it, but a model that knows the schema fills it in better.
            hint = f" It must match this schema: {json_text.spaced(wanted.schema)}"
            hint = "Answer in JSON only." + hint * bool(wanted.schema)
            turns.append({"role": "system", "content": hint})
        return self._rendered(template, turns, tools, request).partition(end)[0]

    def parser_maker(self, request: ChatRequest) -> Callable[[], ReplyParser]:
        tools, notation = OfferedTools(request), self._NOTATION or Notation.NONE
        return lambda: with_calls(self._parser(request, tools), tools, notation)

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

    @property
    def _makes_calls(self) -> bool:
        return self._NOTATION is not None

    def _has_place_for_tools(self, template: Template) -> bool:
        return template.renders_tools

    def _turns(self, turns: list[Fields], request: ChatRequest) -> list[Fields]:
        """The history as this model can be shown it, before any spelling is hidden."""
        if self._makes_calls or not has_calls(turns):
            return turns
        request.note("This model makes no tool calls, so past ones are shown to it as text.")
        return without_calls(turns)

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        """The prompt as text."""
        return template.render(messages, tools)

    def _rendered(
        self, template: Template, turns: list[Fields], tools: list[Fields], request: ChatRequest
    ) -> str:
        """As they are if the template takes them so, and else in the nearest form that it takes."""

        def render(form: list[Fields]) -> str:
            return self._render(template, hide(form), hide(tools), request.effort)

        hide = self._escape.hide
        try:
            return render(turns)
        except InputError as error:
            for form, change in rearrangements(turns):
                with contextlib.suppress(InputError):
                    text = render(form)
                    request.note(f"The model's chat template refuses a history, so {change}.")
                    return text
            raise InputError(self._escape.reveal(str(error))) from error

    def _parser(self, request: ChatRequest, tools: OfferedTools) -> ReplyParser:
        """Without the calls that are written as text."""
        return TextParser(self._tokenizer.stream(has_begun=request.continues))

    @cached_property
    def _guarded(self) -> Tokenizer:
        """Its control tokens are those that no message may spell."""
        return self._tokenizer

    @cached_property
    def _escape(self) -> ControlEscape:
        return ControlEscape(self._guarded.controls)

    def _template(self, with_tools: bool) -> Template:
        if with_tools not in self._templates:
            self._templates[with_tools] = self._load(with_tools)
        return self._templates[with_tools]

    def _load(self, with_tools: bool) -> Template:
        return load_template(self._folder, with_tools)

    def _check(self, conversation: CheckedChat, tools: list[Fields]) -> None:
        messages = conversation.messages
        if tools and not self._makes_calls:
            raise InputError(
                "Tool calls are not supported for this model's family; leave out the tools."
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

    has_one_system = True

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


def _fields(message: ChatTurn) -> Fields:
    """The message as templates expect it: content a string, arguments an object."""
    # Joined before they are hidden, since a spelling may span two parts.
    fields: Fields = message.fields | {"role": message.role, "content": "".join(message.parts)}
    if message.reasoning or fields.get("reasoning_content") is not None:
        fields["reasoning_content"] = message.reasoning
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [
            sent | {"function": {"name": call.name, "arguments": call.arguments}}
            for sent, call in zip(calls, message.calls, strict=True)
        ]
    return fields


class TextParser:
    """A reply that is all text."""

    thinking = False

    def __init__(self, stream: TextStream) -> None:
        self.tool_calls: list[ToolCall] = []
        self._stream = stream

    def push(self, token: int) -> Delta:
        return Delta(self._stream.push(token))

    def finish(self, has_stopped: bool = True) -> Delta:
        return Delta(self._stream.flush())

    def end_thinking(self) -> list[int]:
        return []
