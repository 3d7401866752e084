"""Scores a request's prompt, and says how much of it saved state may still spare."""

from collections.abc import Sequence
from typing import NamedTuple

from deltafin.client.arrays import Array, shared_length
from deltafin.client.decoding.answer import Logprob
from deltafin.client.decoding.logprobs import logprob_of
from deltafin.client.engine.engine import Engine
from deltafin.client.engine.head import BLOCK_BYTES, BLOCK_COPIES, PromptReader
from deltafin.client.requests.builder import LEAST_BRANCH, Request

MOST_REMEMBERED, MOST_PROMPTS = 200_000, 256
"""Of tokens and their alternatives, and of prompts."""


class _ScoredPrompt(NamedTuple):
    ids: Sequence[int]
    logprobs: list[Logprob]
    alternatives: int


class ScoredPrompts:
    """The latest that were scored from their start. Saved state has no logits to score again."""

    def __init__(self) -> None:
        self._kept: list[_ScoredPrompt] = []

    def longest(self, prompt: Sequence[int], alternatives: int) -> list[Logprob]:
        best = list[Logprob]()
        for kept in (each for each in self._kept if each.alternatives == alternatives):
            length = shared_length(prompt, kept.ids)
            best = kept.logprobs[:length] if length > len(best) else best
        return best

    def add(self, prompt: Sequence[int], logprobs: list[Logprob], alternatives: int) -> None:
        kept = self._kept
        kept.append(_ScoredPrompt(tuple(prompt), logprobs, alternatives))
        size = sum(len(each.ids) * (1 + each.alternatives) for each in kept)
        while size > MOST_REMEMBERED or len(kept) > MOST_PROMPTS:
            oldest = kept.pop(0)
            size -= len(oldest.ids) * (1 + oldest.alternatives)


class Scorer:
    """For a request that scores nothing, and so needs only the logits of its last row."""

    size = 0
    """Of the logits that it holds while the prompt is read."""

    def reusable(self, ids: list[int]) -> list[int]:
        """The beginning that saved state may spare, since none of its logits are needed."""
        return ids[:-1]

    def reusable_after(self, other: Request, ids: list[int]) -> list[int]:
        """The same, once the other request has read its prompt."""
        return ids[:-1]

    def recall(self) -> None:
        """Takes what an earlier prompt with the same beginning has found."""

    def branches(self, restored: int) -> list[int]:
        """Further lengths at which to save the state, after so many tokens were restored."""
        return []

    def reader(self, start: int) -> PromptReader | None:
        """For a step that starts there."""
        return None

    def finish(self) -> list[Logprob]:
        return []


class PromptScorer(Scorer):
    """The row before a token gives that token's logprob."""

    def __init__(self, request: Request, engine: Engine, known: ScoredPrompts) -> None:
        tokenizer, logits = engine.tokenizer, 4 * len(request.prompt) * engine.network.vocabulary
        self.size = BLOCK_COPIES * min(BLOCK_BYTES, logits)
        self._ids, self._first = request.prompt, request.scored_from or 0
        self._alternatives = request.options.logprobs or 0
        self._tokenizer, self._known, self._is_one_off = tokenizer, known, request.is_one_off
        self._found = [logprob_of(self._ids[0], None, 0, tokenizer)] * (not self._first)

    def reusable(self, ids: list[int]) -> list[int]:
        return ids[: self._next_row]

    def reusable_after(self, other: Request, ids: list[int]) -> list[int]:
        # Only one that is scored from its start leaves the logprobs of that beginning too.
        return ids[:-1] if other.scored_from == 0 else self.reusable(ids)

    def recall(self) -> None:
        found = self._known.longest(self._ids, self._alternatives)[self._first :]
        self._found = max(self._found, found, key=len)

    def branches(self, restored: int) -> list[int]:
        # Two have parted there, and a question's other choices are likely to.
        return [self._next_row] * (self._next_row - restored >= LEAST_BRANCH)

    def reader(self, start: int) -> PromptReader:
        def take(row: int, logits: Array) -> None:
            for position, each in enumerate(logits, start + row):
                if position == self._next_row and position + 1 < len(self._ids):
                    token, count = self._ids[position + 1], self._alternatives
                    self._found.append(logprob_of(token, each, count, self._tokenizer))

        return PromptReader(self._next_row - start, take)

    def finish(self) -> list[Logprob]:
        if not (self._first or self._is_one_off):
            self._known.add(self._ids, self._found, self._alternatives)
        return self._found

    @property
    def _next_row(self) -> int:
        """The first whose logits it still needs."""
        return self._first + len(self._found) - 1


def scorer_for(request: Request, engine: Engine, known: ScoredPrompts) -> Scorer:
    return Scorer() if request.scored_from is None else PromptScorer(request, engine, known)
