"""Greedy decoding: the prompt in chunks, then a pass for each token."""

import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from deltafin.client.awake import awake
from deltafin.client.decoding.reply import Piece, Reply
from deltafin.client.leases import Array
from deltafin.client.text.chat import Delta, ReplyParser
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.engine import Engine

PLANNED_ANSWER = 256
TEXT_BLOCK = 100_000


@dataclass(frozen=True)
class Limits:
    max_new: int | None = None
    think_budget: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, Integral) or value < 0):
                raise InputError(f"{name} must be a whole number from 0 up, not {value!r}.")


def refuse_if_far_too_long(engine: "Engine", texts: Iterable[str]) -> None:
    """Tokenizing takes a hundred times a text's size in memory, so a huge one goes in blocks."""
    texts, context, tokens = list(texts), engine.network.context, 0
    if sum(map(len, texts)) <= max(context, TEXT_BLOCK):
        return
    for text in texts:
        for start in range(0, len(text), TEXT_BLOCK):
            tokens += len(engine.tokenizer.encode(text[start : start + TEXT_BLOCK]))
            # The margin is for the tokens that the cuts add.
            if tokens > context + context // 100:
                raise InputError(
                    f"The prompt is longer than the model's context of {context:,} tokens: "
                    "shorten it."
                )


def decode(engine: "Engine", prompt: list[int], parser: ReplyParser, limits: Limits) -> Reply:
    """Checks the prompt and makes room for it now. The work starts when the reply is read."""
    network = engine.network
    if not prompt:
        raise InputError("The prompt is empty: give some text.")
    if not 0 <= min(prompt) <= max(prompt) < network.vocabulary:
        raise InputError(f"The prompt has an id outside the model's {network.vocabulary:,}.")
    room = network.context - len(prompt)
    if room < 1:
        raise InputError(
            f"The prompt has {len(prompt):,} tokens, and the model's context is "
            f"{network.context:,}: shorten it."
        )
    max_new = room if limits.max_new is None else min(limits.max_new, room)
    positions = len(prompt) + min(max_new, PLANNED_ANSWER)
    rows = engine.allowance.chunk_rows(len(prompt), positions, engine.backend.most_rows)
    limits = Limits(max_new, limits.think_budget)
    return Reply(prompt, lambda reply: _Run(engine, reply, parser, limits, rows).pieces())


class _Run:
    def __init__(
        self, engine: "Engine", reply: Reply, parser: ReplyParser, limits: Limits, rows: int
    ) -> None:
        self._engine = engine
        self._reply = reply
        self._parser = parser
        self._limits = limits
        self._rows = rows
        self._cache: list[Any] = []

    def pieces(self) -> Generator[Piece, None, None]:
        reply = self._reply
        try:
            with awake():
                yield from self._tokens()
            rest = self._parser.finish()
            reply.tool_calls = self._parser.tool_calls
            if rest.text or rest.reasoning:
                yield self._add(rest)
        except (KeyboardInterrupt, GeneratorExit):
            reply.finish_reason = reply.finish_reason or "interrupt"
            raise
        finally:
            self._cache = []
            self._engine.rest()

    def _tokens(self) -> Generator[Piece, None, None]:
        reply, parser, budget = self._reply, self._parser, self._limits.think_budget
        unseen, forced = list(reply.prompt_ids), []
        while len(reply.output_ids) != self._limits.max_new:
            if budget is not None and len(reply.output_ids) >= budget and parser.thinking:
                forced, budget = parser.end_thinking(), None
            if forced:
                # The model sees these with its next pass, which they do not make dearer.
                token = forced.pop(0)
            else:
                token, unseen = int(self._logits(unseen).argmax()), []
            reply.output_ids.append(token)
            if token in self._engine.stop_ids:
                reply.finish_reason = "stop"
                return
            unseen.append(token)
            yield self._add(parser.push(token))
        reply.finish_reason = "length"
        if parser.thinking and reply.output_ids:
            self._engine.observer.warn(
                f"Thinking used up all {len(reply.output_ids):,} tokens before an answer began: "
                "raise --max-new, or set a lower --think-budget or --effort."
            )

    def _add(self, delta: Delta) -> Piece:
        self._reply.text += delta.text
        self._reply.reasoning += delta.reasoning
        return Piece(delta.text, delta.reasoning)

    def _logits(self, ids: list[int]) -> Array:
        engine, reply, stats = self._engine, self._reply, self._reply.stats
        is_prompt = not self._cache
        before = engine.session.delivered.copy()
        started = time.perf_counter()
        try:
            if is_prompt:
                self._cache = engine.network.make_cache()
                return self._prefill(ids, before["remote"])
            engine.allowance.extend(len(reply.prompt_ids) + len(reply.output_ids))
            stats.passes += 1
            logits = self._pass("decode", ids, is_last=True)
            assert logits is not None
            return logits
        finally:
            # Timed pass by pass, so that a slow reader does not count.
            seconds = time.perf_counter() - started
            stats.prefill_s += seconds * is_prompt
            stats.decode_s += seconds * (not is_prompt)
            for tier, size in (engine.session.delivered - before).items():
                stats.bytes[tier] += size

    def _prefill(self, ids: list[int], fetched_before: int) -> Array:
        engine, layers = self._engine, self._engine.network.layers
        label = f"Reading {len(ids):,} token{'s' * (len(ids) > 1)}"
        first, chunk = 0, ids

        def on_routes(layer: int, _: Array) -> None:
            fetched = engine.session.delivered["remote"] - fetched_before
            text = f"{label}, {format_size(fetched)} downloaded" if fetched else label
            engine.observer.progress(text, first + len(chunk) * layer / layers, len(ids))

        # Ids that were forced at once ride along, and need no chunk of their own.
        rows = self._rows if self._rows < len(self._reply.prompt_ids) else len(ids)
        logits = None
        try:
            for first in range(0, len(ids), rows):
                chunk = ids[first : first + rows]
                logits = self._pass("prefill", chunk, first + rows >= len(ids), on_routes)
        finally:
            engine.observer.progress(label, len(ids), len(ids))
        engine.allowance.settle(len(ids))
        assert logits is not None
        return logits

    def _pass(
        self, stage: str, ids: Sequence[int], is_last: bool, on_routes: Any = None
    ) -> Array | None:
        profile = self._reply._profiles[stage]
        profile.tokens += len(ids)
        return self._engine.forward(ids, self._cache, profile, is_last, on_routes)
