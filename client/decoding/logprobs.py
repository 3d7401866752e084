"""Log-probabilities of tokens, those of a prompt among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.decoding.answer import Candidate, Logprob
from deltafin.client.decoding.sampling import likeliest, log_probabilities
from deltafin.client.engine.head import PromptReader
from deltafin.client.requests.builder import Request
from deltafin.client.text.tokenizers.base import Tokenizer

MOST_REMEMBERED, MOST_PROMPTS = 200_000, 256
"""Of tokens and their alternatives, and of prompts."""


def logprob_of(token: int, logits: Array | None, count: int, tokenizer: Tokenizer) -> Logprob:
    """With `count` alternatives."""

    def spelling(each: int) -> str:
        stream = tokenizer.stream()
        return stream.push(each) + stream.flush()

    if logits is None:
        return Logprob(token, spelling(token), None)
    scores = log_probabilities(logits)
    top = (
        Candidate(each, spelling(each), float(scores[each])) for each in likeliest(scores, count)
    )
    return Logprob(token, spelling(token), float(scores[token]), tuple(top))


class _ScoredPrompt(NamedTuple):
    ids: Array
    logprobs: list[Logprob]
    alternatives: int


class ScoredPrompts:
    """The latest that were scored from their start. Saved state has no logits to score again."""

    def __init__(self) -> None:
        self._kept: list[_ScoredPrompt] = []

    def longest(self, prompt: Sequence[int], alternatives: int) -> list[Logprob]:
        ids, best = np.array(prompt), list[Logprob]()
        for kept in (each for each in self._kept if each.alternatives == alternatives):
            most = min(len(ids), len(kept.ids))
            length = int(np.append(ids[:most] != kept.ids[:most], True).argmax())
            best = kept.logprobs[:length] if length > len(best) else best
        return best

    def add(self, prompt: Sequence[int], logprobs: list[Logprob], alternatives: int) -> None:
        kept = self._kept
        kept.append(_ScoredPrompt(np.array(prompt), logprobs, alternatives))
        size = sum(len(each.ids) * (1 + each.alternatives) for each in kept)
        while size > MOST_REMEMBERED or len(kept) > MOST_PROMPTS:
            oldest = kept.pop(0)
            size -= len(oldest.ids) * (1 + oldest.alternatives)


class PromptScorer:
    """One request's. The row before a token gives that token's logprob."""

    def __init__(self, request: Request, tokenizer: Tokenizer, known: ScoredPrompts) -> None:
        self._ids, self._first = request.prompt, request.scored_from or 0
        self._alternatives = request.options.logprobs or 0
        self._tokenizer, self._known, self._is_one_off = tokenizer, known, request.is_one_off
        self._found = [logprob_of(self._ids[0], None, 0, tokenizer)] * (not self._first)

    @property
    def next_row(self) -> int:
        """The first that it still needs, and so the most that saved state may spare."""
        return self._first + len(self._found) - 1

    def recall(self) -> None:
        """Takes what an earlier prompt with the same beginning has found."""
        found = self._known.longest(self._ids, self._alternatives)[self._first :]
        self._found = max(self._found, found, key=len)

    def reader(self, start: int) -> PromptReader:
        """For a step that starts there."""

        def take(row: int, logits: Array) -> None:
            for position, each in enumerate(logits, start + row):
                if position == self.next_row and position + 1 < len(self._ids):
                    token, count = self._ids[position + 1], self._alternatives
                    self._found.append(logprob_of(token, each, count, self._tokenizer))

        return PromptReader(self.next_row - start, take)

    def finish(self) -> list[Logprob]:
        if not (self._first or self._is_one_off):
            self._known.add(self._ids, self._found, self._alternatives)
        return self._found
