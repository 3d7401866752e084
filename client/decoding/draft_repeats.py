"""Keeps n-gram drafts beside another drafter, for where the text plainly repeats itself."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from deltafin.client.decoding.drafter import Drafter, Drafting, Guess
from deltafin.client.decoding.ngram import NgramDrafter

if TYPE_CHECKING:
    import mlx.core as mx

SURE = 0.75


class RepeatsFirst:
    def __init__(self, drafter: Drafter) -> None:
        self.name, self.taps, self.footprint = drafter.name, drafter.taps, drafter.footprint
        self.close = drafter.close
        self._drafter = drafter

    def start(self) -> "_Both":
        return _Both(self._drafter.start())


class _Both:
    def __init__(self, other: Drafting) -> None:
        self.histories = other.histories
        self._other, self._repeats = other, NgramDrafter().start()

    def observe(self, residuals: Sequence["mx.array"]) -> None:
        self._other.observe(residuals)

    def guesses(self, ids: Sequence[int]) -> Iterator[Guess]:
        repeats = self._repeats.guesses(ids)
        if (first := next(repeats, None)) and first.chance >= SURE:
            return itertools.chain([first], repeats)
        return self._other.guesses(ids)
