"""Turns a request's spec into ids for one model. Any thread may, since nothing here computes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from deltafin.client.arrays import shared_length
from deltafin.client.engine.engine import Engine
from deltafin.client.requests.fitting import (
    TEXT_BLOCK,
    checked_ids,
    fitted_options,
    refuse_if_far_too_long,
    texts_in,
)
from deltafin.client.requests.guides import Guide, PenaltyGuide, Vocabulary
from deltafin.client.requests.images import keys_of, with_images_read
from deltafin.client.requests.spec import Calls, Options, Penalties, RequestSpec, Tool, least
from deltafin.client.text.chat import ChatFormat, ChatRequest, ImageChat, ReplyParser
from deltafin.client.text.conversation import CheckedChat, read_conversation
from deltafin.client.text.image_parts import PlacedImage
from deltafin.client.text.json_objects import ParameterError, unsupported
from deltafin.client.text.template_chat import TextParser
from deltafin.client.text.turns import without_system
from deltafin.tiers.errors import InputError

LEAST_BRANCH = 64
"""The fewest shared tokens that are worth saving a state for, or waiting for one."""

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    """Checked and tokenized, and so ready to be submitted."""

    prompt: list[int]
    parser: Callable[[], ReplyParser]
    options: Options
    """Its `max_new` is set, and within the context."""
    branches: Sequence[int] = ()
    """The lengths of the prompt at which other requests are likely to part from it, ascending."""
    guides: Sequence[Callable[[], Guide]] = ()
    most_calls: int | None = None
    is_one_off: bool = False
    """Whether nobody will continue it, so that only its first branch is worth saving."""
    scored_from: int | None = None
    """The first of the prompt's tokens that gets a logprob."""
    advice: str = "raise --max-new, or set a lower --think-budget or --effort"
    """For when thinking uses up its tokens."""
    label: str = ""
    """What `status` calls it. It has nothing of the prompt."""
    images: Sequence[PlacedImage] = ()
    notes: Sequence[str] = ()
    """What was mended or left out, for whoever reads the answer and not the log."""
    may_be_saved: Callable[[], bool] = lambda: True
    """Asked before its state or a checkpoint is saved, since it may have been forgotten."""

    @cached_property
    def keys(self) -> list[int]:
        """What stands for the prompt wherever work is reused. Without images, its ids."""
        return keys_of(self.prompt, self.images)

    @cached_property
    def image_bytes(self) -> int:
        """Of the files that it holds."""
        return sum(len(each.image.file.data) for each in self.images)


class _CheckedChat(NamedTuple):
    request: ChatRequest
    calls: Calls
    thinks: bool
    image_rows: int


class RequestBuilder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Made on first use, since only grammars and the server need it."""
        return Vocabulary(self._engine.tokenizer, self._engine.stop_ids)

    @property
    def sees(self) -> bool:
        return isinstance(self._engine.chat, ImageChat) and self._engine.has_tower

    def build(self, spec: RequestSpec, warn: Warn) -> Request:
        penalties, size = spec.penalties, self._engine.network.vocabulary
        if not all(0 <= token < size for token in penalties.bias):
            raise ParameterError("logit_bias", f"the ids end before {size}.")
        request = self._text(spec) if spec.messages is None else self._chat(spec, warn)
        options = spec.options
        if not options.temperature and (options.top_p != 1 or options.seed is not None):
            warn("Without a temperature, top-p and the seed have no effect.")
        if not options.temperature and (options.top_k > 0 or options.min_p):
            warn("Without a temperature, top-k and min-p have no effect.")
        if penalties == Penalties():
            return request
        guide = partial(PenaltyGuide, penalties, request.prompt)
        return replace(request, guides=[guide, *request.guides])

    def chat_prompt(self, spec: RequestSpec, warn: Warn, longest: int) -> list[int]:
        """Only the ids. They may exceed the context, if the chat has up to `longest` characters."""
        return self._engine.chat.encode(self._checked(spec, warn, longest).request)

    def _text(self, spec: RequestSpec) -> Request:
        tokenizer, is_scored = self._engine.tokenizer, spec.context is not None
        context = (
            []
            if not is_scored or _is_empty_text(spec.context)
            else self._encoded(spec.context, tokenizer.encode)
        )
        own = self._encoded(spec.prompt, self._continuation if context else tokenizer.encode)
        if context and not own:
            raise InputError("The text to score is empty: give some.")
        ids = context + own
        has_begun = any(token not in tokenizer.controls.values() for token in ids)
        return Request(
            ids,
            lambda: TextParser(tokenizer.stream(has_begun)),
            fitted_options(self._engine, ids, spec.options),
            # The context's last row gives the first logprob, so each text computes it.
            [len(context) - 1] * (len(context) > 1),
            scored_from=len(context) if is_scored else None,
        )

    def _continuation(self, text: str) -> list[int]:
        """Without the token or the space that some tokenizers put before a text."""
        encode = self._engine.tokenizer.encode_pieces
        lead, ids = encode(["\n"]), encode([f"\n{text}"])
        return ids[len(lead) :] if ids[: len(lead)] == lead else encode([text])

    def _encoded(self, given: Any, encode: Callable[[str], list[int]]) -> list[int]:
        if isinstance(given, str):
            refuse_if_far_too_long(self._engine, [given])
            given = encode(given)
        return checked_ids(given, "The prompt must be text or a list of token ids.")

    def _chat(self, spec: RequestSpec, warn: Warn) -> Request:
        form, notes = self._engine.chat, dict[str, None]()
        chat, calls, thinks, rows = self._checked(spec, notes.setdefault)
        prompt, guides = form.encode(chat), []
        options = fitted_options(self._engine, prompt, spec.options, rows)
        if thinks:
            options = replace(options, think_budget=least(options.think_budget, spec.most_thinking))
        elif options.think_budget is not None:
            warn("There is no thinking, so the thinking budget has no effect.")
        if is_guided := bool(spec.json_format or calls.needs_grammar):
            if spec.continues:
                why = "a JSON format, a strict tool or a required call needs a whole reply"
                raise unsupported("messages", f"{why}; leave out the assistant's beginning.")
            follows = chat.messages[-1]["role"] in ("tool", "function")
            guides.append(self.vocabulary.guide(form, spec.json_format, calls, thinks, follows))
        for note in notes:
            warn(note)
        branches, most_calls = _branches(form, chat, prompt), None if calls.is_parallel else 1
        unlisted = [tool.function for tool in calls.tools]
        chat = replace(chat, unlisted=unlisted, is_guided=is_guided)
        images = form.images_in(chat, prompt) if rows and isinstance(form, ImageChat) else ()
        parser = form.parser_maker(chat)
        return Request(
            prompt, parser, options, branches, guides, most_calls, images=images, notes=list(notes)
        )

    def _checked(self, spec: RequestSpec, note: Warn, longest: int = TEXT_BLOCK) -> _CheckedChat:
        form, calls, effort = self._engine.chat, spec.calls, self._effort(spec, note)
        thinks = form.thinks and effort != "off"
        declared = [{"type": "function", "function": tool.function} for tool in calls.tools]
        spec = with_images_read(spec, self._engine.vision if self.sees else None, note)
        tools, messages = spec.raw_tools or declared, spec.messages or ()
        if spec.keeps_order and form.has_one_system:
            messages = [*messages[:1], *without_system(messages[1:])]
        chat = ChatRequest(
            messages,
            tools,
            effort,
            json_format=spec.json_format,
            continues=spec.continues,
            opens_reply=spec.opens_reply,
            variables=spec.variables,
            last_fault=spec.last_fault,
            note=note,
        )
        conversation = read_conversation(chat)
        calls = replace(calls, tools=[*calls.tools, *_later_tools(conversation)])
        calls.check()
        if tools or calls.tools:
            choice = "none" if calls.only == [] else calls.choice
            # The conversation's are a copy, which the caller cannot change under a reply.
            chat = replace(chat, tools=conversation.tools, tool_choice=choice)
        rows = sum(image.rows for message in conversation.messages for image in message.images)
        texts = texts_in(conversation, thinks and form.keeps_reasoning)
        refuse_if_far_too_long(self._engine, texts, longest, rows)
        return _CheckedChat(chat, calls, thinks, rows)

    def _effort(self, spec: RequestSpec, warn: Warn) -> str | None:
        """The level at which the model will think."""
        effort, setting = spec.effort, self._engine.store.settings.effort
        if effort is None and self._engine.chat.thinks:
            effort = None if setting == "off" and spec.is_thinking_wanted else setting
        level = effort and self._engine.chat.nearest_effort(effort)
        if level != effort:
            warn(f"This model has no effort {effort}, so it thinks at {level or 'its only level'}.")
        return level


def _later_tools(conversation: CheckedChat) -> Iterator[Tool]:
    """Those that system messages declare, as K3's may. A grammar must allow them too."""
    for tool in (tool for message in conversation.messages for tool in message.tools):
        if isinstance(function := tool.get("function", tool), dict) and "name" in function:
            yield Tool({"name": function["name"]}, False, "messages")


def _is_empty_text(given: object) -> bool:
    return isinstance(given, str) and not given


def _branches(form: ChatFormat, chat: ChatRequest, prompt: list[int]) -> list[int]:
    """Where the prompt would differ with another first, or another last, user message.

    A notice that follows the history is one more, since the next turn has its messages there.
    """
    roles = [message["role"] for message in chat.messages]
    chat = replace(chat, continues=False, last_fault=None)  # Both are about its own last message.
    users = [place for place, role in enumerate(roles) if role == "user"]
    others = [
        [*chat.messages[:place], {"role": "user", "content": ""}]
        for place in {*users[:1], *users[-1:]}
    ]
    if chat.tool_choice != "auto" or chat.json_format:
        others.append([*chat.messages, {"role": "assistant", "content": ""}])
    found = set()
    for messages in others:
        # A template may refuse the made-up conversation, which costs only the branch.
        with contextlib.suppress(InputError):
            found.add(shared_length(prompt, form.encode(replace(chat, messages=messages))))
    return sorted(length for length in found if 0 < length < len(prompt))
