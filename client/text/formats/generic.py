"""The chat format of any other model, worked out from its own template."""

from collections.abc import Callable
from functools import cached_property

from deltafin.client.text import json_text
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.reader import with_calls
from deltafin.client.text.calls.styles import CallStyle
from deltafin.client.text.chat import LEVELS, ChatRequest, ReplyParser
from deltafin.client.text.formats.generic_grammar import GenericGrammar
from deltafin.client.text.grammar import ReplyShape
from deltafin.client.text.reasoning import HEADED, TO_USER, HeadedParser, ReasoningParser
from deltafin.client.text.template import Template
from deltafin.client.text.template_chat import TemplateChat, TextParser
from deltafin.client.text.template_module import load_any_template
from deltafin.client.text.template_traits import EFFORT, TemplateTraits
from deltafin.client.text.tokenizers import files
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.turns import (
    Fields,
    has_calls,
    in_call_order,
    with_ids,
    with_one_system,
    without_calls,
    without_strays,
    without_system,
)
from deltafin.tiers.errors import ModelError


class GenericChat(TemplateChat):
    @property
    def thinks(self) -> bool:
        return self._has_template and self._traits.thinks

    @cached_property
    def keeps_reasoning(self) -> bool:  # type: ignore[override]
        return self._has_template and self._traits.keeps_reasoning

    @cached_property
    def has_one_system(self) -> bool:  # type: ignore[override]
        return self._has_template and self._traits.has_one_system

    @property
    def stop_ids(self) -> frozenset[int]:
        stops = self._traits.stops if self._has_template else ()
        return frozenset(self._tokenizer.added[token] for token in stops)

    def nearest_effort(self, effort: str) -> str | None:
        if not self.thinks or effort not in LEVELS:
            return effort
        levels, place = self._traits.levels, LEVELS.index(effort)
        if len(levels) == 1:  # It is an extra, and the template's default is nearer.
            return effort if effort in levels else None
        nearest = *LEVELS[place:], *reversed(LEVELS[:place])
        return next((level for level in nearest if level in levels), None)

    def parser_maker(self, request: ChatRequest) -> Callable[[], ReplyParser]:
        tokenizer, traits, style = self._tokenizer, self._traits, self._style
        tools, markers = OfferedTools(request), traits.markers
        # Whether the reasoning is open depends on the history, such as on a last tool result.
        prompt = self._hidden_prompt(request) if markers or traits.is_headed else ""

        def sorter() -> ReplyParser:
            if traits.is_headed:
                return HeadedParser(tokenizer, prompt.endswith(HEADED[0]), may_call=bool(tools))
            answer = TextParser(tokenizer.stream(has_begun=request.continues))
            if not markers or request.continues or markers.is_closed_in(prompt):
                return answer
            is_expected = self.thinks and request.effort != "off"
            is_open = markers.is_open_in(prompt)
            return ReasoningParser(tokenizer, markers, answer, is_open, is_expected)

        if not style:
            return sorter
        return lambda: with_calls(sorter(), tools, style.notation, style.block)

    def grammar(self, shape: ReplyShape) -> str:
        traits = self._traits
        if traits.is_headed:
            return self._grammar.headed(shape)
        markers, prompt = traits.markers, traits.prompt_end(shape.follows_result)
        if not (shape.thinks and markers) or markers.is_closed_in(prompt):
            return self._grammar.marked(shape, self._style, None, is_open=False)
        return self._grammar.marked(shape, self._style, markers, markers.is_open_in(prompt))

    @cached_property
    def _traits(self) -> TemplateTraits:
        return TemplateTraits(self._template(False), self._template(True), self._tokenizer)

    @property
    def _has_template(self) -> bool:
        """Without one that works, a raw prompt still runs, and a chat says what is wrong."""
        try:
            return bool(self._traits)
        except ModelError as error:
            if isinstance(error.__cause__, OSError):
                raise
            return False

    @cached_property
    def _style(self) -> CallStyle | None:
        path = self._folder / files.CONFIG
        config = files.read_object(path) if files.is_present(path) else {}
        return self._traits.call_style(config.get("tool_parser_type"))

    @cached_property
    def _grammar(self) -> GenericGrammar:
        return GenericGrammar(self._tokenizer)

    @cached_property
    def _guarded(self) -> Tokenizer:
        return self._tokenizer.guarding(self._traits.controls)

    @property
    def _makes_calls(self) -> bool:
        return self._style is not None

    def _has_place_for_tools(self, template: Template) -> bool:
        return template.renders_tools or bool(self._style and self._style.example)

    def _load(self, with_tools: bool) -> Template:
        return load_any_template(self._folder, with_tools)

    def _turns(self, turns: list[Fields], request: ChatRequest) -> list[Fields]:
        turns = [self._with_reasoning(turn) for turn in super()._turns(turns, request)]
        if self._traits.past_calls or not has_calls(turns):
            return in_call_order(without_strays(turns))
        request.note("The model's chat template drops past calls, so they are shown as text.")
        return without_calls(turns)

    def _with_reasoning(self, turn: Fields) -> Fields:
        """Some clients send it back within the text, where it would count as the user's words."""
        markers, text = self._traits.markers, turn["content"].lstrip()
        if turn["role"] != "assistant":
            return turn
        if markers and text.startswith(markers.opening) and markers.closing in text:
            thought, _, text = text.removeprefix(markers.opening).partition(markers.closing)
            turn = turn | {"content": text.lstrip("\n"), "reasoning_content": thought.strip("\n")}
        thought = turn.get("reasoning_content")
        return turn | {self._traits.reasoning_key: thought} if thought else turn

    def _render(
        self, template: Template, messages: list[Fields], tools: list[Fields], effort: str | None
    ) -> str:
        traits, style = self._traits, self._style
        if style and tools and not template.renders_tools:
            first = next((n for n, it in enumerate(messages) if it["role"] != "system"), 0)
            messages = [*messages[:first], _offer(tools, style), *messages[first:]]
        if traits.has_one_system:
            messages = with_one_system(messages)
        elif not traits.takes_system:
            messages = without_system(messages)
        if style and style.id_of:
            messages = with_ids(messages, style.id_of)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["type"], given = "function", call["function"]["arguments"]
            if traits.past_calls and traits.past_calls.takes_text and not isinstance(given, str):
                call["function"]["arguments"] = json_text.spaced(given)
        variables = traits.switch[effort == "off"]
        if effort in traits.levels:
            variables = variables | {EFFORT: traits.levels[effort]}
        text = template.render(messages, tools, **variables)
        # Where messages have headers, a call needs one of its own.
        is_closed = effort == "off" and template.opens_reply and not (traits.is_headed and tools)
        return self._unthinking(text) if is_closed else text

    def _unthinking(self, prompt: str) -> str:
        """With empty reasoning, if the template has no way to turn it off."""
        traits, markers = self._traits, self._traits.markers
        if traits.is_headed:
            return prompt + TO_USER * prompt.endswith(HEADED[0])
        if not (markers and traits.thinks):
            return prompt
        if markers.is_open_in(prompt):
            return prompt + markers.ending
        if traits.switch[1] or markers.is_closed_in(prompt):
            return prompt
        return prompt + markers.beginning + markers.ending


def _offer(tools: list[Fields], style: CallStyle) -> Fields:
    listed = "\n".join(json_text.spaced(tool.get("function", tool)) for tool in tools)
    how = f"Call one in exactly this form, with ARGUMENTS as a JSON object:\n{style.example}"
    return {"role": "system", "content": f"## Tools\nYou can use these tools:\n{listed}\n\n{how}"}
