"""The model that is served: its names, and a client's question as its requests."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from deltafin.client.decoding.request import (
    ContextError,
    Options,
    Request,
    chat_request,
    refuse_if_far_too_long,
    text_request,
)
from deltafin.client.server.errors import ApiError, invalid
from deltafin.client.server.guides import Leaner, Vocabulary
from deltafin.client.server.question import Question
from deltafin.client.text import json_text
from deltafin.client.text.chat import OPENAI_EFFORTS, ChatRequest, fitted_effort
from deltafin.client.text.conversation import read_conversation
from deltafin.client.text.formats.k3 import K3Chat
from deltafin.tiers.errors import InputError, ModelError
from deltafin.tiers.names.addresses import plain_name
from deltafin.tiers.names.origin import short_name

if TYPE_CHECKING:
    from deltafin.client.engine.engine import Engine

UPSTREAM_NAME = "deltafin-kimi-k3"
MOST_WARNINGS = 100


@dataclass(frozen=True)
class PreparedRequest:
    key: bytes
    """Equal for requests that ask for the same tokens, however they want them sent."""
    requests: Sequence[Request]
    """One for each choice."""
    is_repeatable: bool
    """Whether it always gets the same answer, being greedy or seeded."""


class ServedModel:
    """Any thread may use it, since nothing here computes."""

    def __init__(self, engine: "Engine") -> None:
        full_name = plain_name(engine.store.origin.name)
        self.name = short_name(full_name)
        self.vocabulary = Vocabulary(engine)
        self.context = engine.network.context
        self._engine = engine
        self._names = {self.name, UPSTREAM_NAME, full_name}
        self._warned: set[str] = set()

    def check_name(self, name: str | None) -> None:
        """A name is only ever compared, so none can open a path or start a download."""
        if name and name.lower() not in {each.lower() for each in self._names}:
            message = (
                f"The model {name!r:.100} is not served here: name {self.name!r}, or start "
                "another server with `deltafin serve --model`."
            )
            raise ApiError(message, "model", "model_not_found", 404)
        if name == UPSTREAM_NAME and not isinstance(self._engine.chat, K3Chat):
            self._warn(f"A request names {UPSTREAM_NAME}, and is answered by {self.name}.")

    def note_without_effect(self, field: str) -> None:
        self._warn(f"A request has {field!r:.60}, which has no effect here.")

    def text_of(self, ids: Sequence[int]) -> str:
        stream = self._engine.tokenizer.stream()
        return "".join(map(stream.push, ids)) + stream.flush()

    def order(self, question: Question) -> PreparedRequest:
        engine, leaning, options = self._engine, question.leaning, self._options(question)
        if not all(0 <= token < engine.network.vocabulary for token in leaning.bias):
            raise invalid("logit_bias", f"the ids end before {engine.network.vocabulary}.")
        effort, guide = self._effort(question), None
        with _blaming(question.place):
            if question.prompts:
                firsts = [text_request(engine, prompt, options) for prompt in question.prompts]
            else:
                chat, thinks = self._chat(question, effort), engine.chat.thinks and effort != "off"
                # Templates drop past reasoning.
                has_reasoning = thinks and isinstance(engine.chat, K3Chat)
                refuse_if_far_too_long(engine, _texts(chat, has_reasoning))
                firsts = [chat_request(engine, chat, options)]
                guide = self.vocabulary.guide(question.format, question.calls, thinks)
        guides = [each for each in (partial(Leaner, leaning) if leaning else None, guide) if each]
        requests = [
            replace(first, guides=guides, options=_of_choice(first.options, choice))
            for first in firsts
            for choice in range(question.choices)
        ]
        terms = [(first.prompt, first.options) for first in firsts]
        rest = bool(question.prompts), question.choices, leaning, question.calls, question.format
        key = sha256(repr((terms, rest)).encode()).digest()
        return PreparedRequest(key, requests, not options.temperature or options.seed is not None)

    def _options(self, question: Question) -> Options:
        limits = question.max_new, self._engine.store.settings.server_max_tokens
        options = Options(
            max_new=min((limit for limit in limits if limit), default=None),
            stop=tuple(question.stop),
            logprobs=question.logprobs,
        )
        if not question.temperature:
            return options
        return replace(
            options, temperature=question.temperature, top_p=question.top_p, seed=question.seed
        )

    def _effort(self, question: Question) -> str | None:
        effort = question.effort and OPENAI_EFFORTS.get(question.effort, question.effort)
        if self._engine.chat.thinks:
            effort = effort or self._engine.store.settings.effort
            return fitted_effort(self._engine.chat, effort, self._warn)
        if effort not in (None, "off"):
            self._warn("This model does not think, so a request's reasoning effort has no effect.")
        return None

    def _chat(self, question: Question, effort: str | None) -> ChatRequest:
        calls, form, messages = question.calls, question.format, question.messages
        tools = [{"type": "function", "function": tool.function} for tool in calls.tools]
        choice = calls.choice if calls.allowed else "none"
        chat = ChatRequest(messages, tools or None, effort, choice if tools else None)
        if isinstance(self._engine.chat, K3Chat):
            if not form:
                return chat
            if form.schema is None:
                return replace(chat, response_format={"type": "json_object"})
            wanted = {"type": "json_schema", "json_schema": {"schema": form.schema}}
            return replace(chat, response_format=wanted)
        # The grammar sees to both, but a model that knows the schema fills it in better.
        if form:
            hint = f" It must match this schema: {json_text.spaced(form.schema)}" * bool(
                form.schema
            )
            messages = [*messages, {"role": "system", "content": f"Answer in JSON only.{hint}"}]
        is_required = chat.tool_choice == "required"
        return replace(chat, messages=messages, tool_choice=None if is_required else choice)

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MOST_WARNINGS:
            self._warned.add(text)
            self._engine.observer.warn(text)


def _texts(chat: ChatRequest, has_reasoning: bool) -> Iterator[str]:
    """What its prompt is sure to hold, each at its shortest."""
    conversation = read_conversation(chat)
    values: list[object] = [*conversation.tools, conversation.schema or ""]
    for message in conversation.messages:
        values += ["".join(message.parts), message.reasoning * has_reasoning, *message.tools]
        for call in message.calls:
            given = call.arguments
            values += given.values() if isinstance(given, dict) else [given]
    return (each if isinstance(each, str) else json_text.canonical(each) for each in values)


def _of_choice(options: Options, choice: int) -> Options:
    return options if options.seed is None else replace(options, seed=options.seed + choice)


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        # Agents shorten their history when they see this code.
        code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
        raise ApiError(str(error), place, code) from None
