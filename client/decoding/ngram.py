"""Drafts from the context: what followed the last time that the text ended like this."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from deltafin.client.decoding.drafter import Guess
from deltafin.client.kernels.caches import History
from deltafin.client.planning import Footprint

LENGTHS = 1, 2, 3, 4, 6, 9, 16
CHANCES = 0.15, 0.25, 0.45, 0.55, 0.75, 0.85, 0.95
"""A first belief in a match of at least that length. Each has a measured record of its own."""


class NgramDrafter:
    name = "ngram"
    taps: Sequence[int] = ()
    footprint = Footprint(state=0, per_position=32, per_row=0)

    def start(self) -> "_Lookup":
        return _Lookup()

    def close(self) -> None:
        pass


class _Lookup:
    histories: Sequence[History] = ()

    def __init__(self) -> None:
        self._ids = np.empty(0, np.int32)

    def observe(self, residuals: object) -> None:
        pass

    def guesses(self, ids: Sequence[int]) -> Iterator[Guess]:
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
            yield Guess(int(token), CHANCES[bisect.bisect_right(LENGTHS, length) - 1])
            length += 1
