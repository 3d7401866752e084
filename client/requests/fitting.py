"""Checks that a prompt fits a model's vocabulary and context, and refuses a huge one early."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from deltafin.client.engine.engine import Engine
from deltafin.client.requests.spec import ContextError, Options
from deltafin.client.text import json_text
from deltafin.client.text.conversation import CheckedChat
from deltafin.tiers.errors import InputError

TEXT_BLOCK = 100_000


def fitted_options(
    engine: Engine, prompt: list[int], options: Options, image_rows: int = 0
) -> Options:
    """With a `max_new` that the context has room for."""
    network, resume = engine.network, checked_ids(options.resume, "resume must list token ids.")
    if not prompt:
        raise InputError("The prompt is empty: give some text.")
    for name, ids in (("The prompt", prompt), ("The answer to resume", resume)):
        if ids and not 0 <= min(ids) <= max(ids) < network.vocabulary:
            raise InputError(f"{name} has an id outside the model's {network.vocabulary:,}.")
    room = network.context - len(prompt)
    if room < (options.max_new != 0):
        raise ContextError(len(prompt), network.context, rows=image_rows)
    max_new = room if options.max_new is None else min(options.max_new, room)
    return replace(options, max_new=max_new, resume=resume)


def refuse_if_far_too_long(
    engine: Engine, texts: Iterable[str], longest: int = TEXT_BLOCK, rows: int = 0
) -> None:
    """Tokenizing takes 100 times a text's size in memory, so a huge one goes in blocks.

    `rows` are those of the images beside the texts.
    """
    texts, context, tokens = list(texts), engine.network.context, rows
    if rows + sum(map(len, texts)) <= max(context, longest):
        return
    if rows > context:
        raise ContextError(rows, context, is_counted=False, rows=rows)
    for text in texts:
        for start in range(0, len(text), TEXT_BLOCK):
            tokens += len(engine.tokenizer.encode(text[start : start + TEXT_BLOCK]))
            # The margin is for the tokens that the cuts add.
            if tokens > context + context // 100:
                raise ContextError(tokens - context // 100, context, is_counted=False, rows=rows)


def texts_in(conversation: CheckedChat, has_reasoning: bool) -> Iterator[str]:
    """What its prompt is sure to hold, each at its shortest."""
    form = conversation.json_format
    values: list[object] = [*conversation.tools, (form and form.schema) or ""]
    for message in conversation.messages:
        values += ["".join(message.parts), message.reasoning * has_reasoning, *message.tools]
        for call in message.calls:
            given = call.arguments
            values += given.values() if isinstance(given, dict) else [given]
    return (each if isinstance(each, str) else json_text.canonical(each) for each in values)


def checked_ids(given: Iterable[int], complaint: str) -> list[int]:
    try:
        if isinstance(given, bytes | bytearray | Mapping):
            raise TypeError
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise InputError(complaint) from error
