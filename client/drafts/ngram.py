"""N-gram drafts, alone or before another drafter: what followed when the text last ended so."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from deltafin.client.drafts.drafter import Drafter, Drafting, DraftToken
from deltafin.client.footprint import Footprint

LENGTHS = 1, 2, 3, 4, 6, 9, 16, 32
CHANCES = 0.15, 0.25, 0.45, 0.55, 0.75, 0.85, 0.95, 0.99
"""A first belief in a match of at least that length. Each has a measured record of its own."""
SURE = 0.75


class NgramDrafter(Drafter):
    name = "ngram"
    footprint = Footprint(state=0, per_position=32, per_row=0)

    def start(self) -> "_Lookup":
        return _Lookup()


class _Lookup(Drafting):
    def __init__(self) -> None:
        self._ids = np.empty(0, np.int32)

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        known = self._ids = np.append(self._ids, np.array(ids[len(self._ids) :], np.int32))
        ends, length = np.flatnonzero(known[:-1] == known[-1]), 1
        if not len(ends):
            return
        while length < LENGTHS[-1]:
            longer = ends[(ends >= length) & (known[ends - length] == known[-1 - length])]
            if not len(longer):
                break
            ends, length = longer, length + 1
        # A match that runs into the end of the text is a repetition, and goes round.
        for token in itertools.cycle(known[ends[-1] + 1 :]):
            yield DraftToken(int(token), CHANCES[bisect.bisect_right(LENGTHS, length) - 1])
            length += 1


class RepeatsFirst:
    """Another drafter, which gives way to n-grams wherever those are `SURE`."""

    def __init__(self, drafter: Drafter) -> None:
        self.name, self.taps, self.footprint = drafter.name, drafter.taps, drafter.footprint
        self.close = drafter.close
        self._drafter = drafter

    def start(self) -> "_Both":
        return _Both(self._drafter.start())


class _Both:
    def __init__(self, other: Drafting) -> None:
        self.histories, self.observe = other.histories, other.observe
        self._other, self._repeats = other, NgramDrafter().start()

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        repeats = self._repeats.draft_tokens(ids)
        if (first := next(repeats, None)) and first.chance >= SURE:
            return itertools.chain([first], repeats)
        return self._other.draft_tokens(ids)
