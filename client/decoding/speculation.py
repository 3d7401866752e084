"""One request's drafts. If its drafter fails, the request goes on without them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from deltafin.client.drafts.drafter import Drafter, Drafting
from deltafin.client.drafts.length import (
    MOST_DRAFTS,
    SHORT_DRAFTS,
    Draft,
    DraftLength,
    PassEstimate,
)
from deltafin.client.engine.engine import Engine
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.client.profile import Profile
from deltafin.tiers.errors import BudgetError


class Speculation:
    def __init__(self, engine: Engine, drafter: Drafter | None) -> None:
        self.draft = Draft()
        """Of the latest pass that was planned."""
        self.histories: Sequence[KVCache] = ()
        """The drafter's, which are saved with the model's state."""
        self._engine, self._drafter = engine, drafter
        self._drafting: Drafting | None = None
        self._most = SHORT_DRAFTS

    @property
    def taps(self) -> Sequence[int]:
        return self._drafter.taps if self._drafter and self._drafting else ()

    def size(self, positions: int, chunk: int, is_reading: bool) -> int:
        """The drafter's own memory, and after the prompt that of a draft's rows."""
        if not self._drafter:
            return 0
        if is_reading:
            return self._drafter.footprint.working(positions, chunk)
        footprint = self._engine.memory_plan.footprint
        row = footprint.per_row + footprint.per_draft + positions * footprint.per_score
        return self._drafter.footprint.working(positions, 0) + self._most * row

    def start(self) -> None:
        if self._drafter:
            self._drafting = self._drafter.start()
            self.histories = self._drafting.histories

    def propose(
        self,
        ids: list[int],
        room: int,
        lengths: DraftLength,
        estimate: PassEstimate,
        profile: Profile,
    ) -> list[int]:
        """Sets `draft`, with at most `room` ids, and gives those."""
        self.draft = Draft()
        if self._drafting:
            with self._tolerating(), self._engine.reading(profile):
                proposed = self._drafting.draft_tokens(ids)
                known = range(self._engine.network.vocabulary)
                proposed = itertools.takewhile(lambda each: each.token in known, proposed)
                self.draft = lengths.draft(proposed, min(self._most, room), estimate)
        return self.draft.ids

    def observe(self, step: SequenceStep, rows: int) -> None:
        if self._drafting and step.taps:
            with self._tolerating():
                for residuals in step.tapped(rows):
                    self._drafting.observe(residuals)

    def widen_after(self, rows: int, make_room: Callable[[], None]) -> None:
        """If so many accepted rows held the longest draft allowed, and memory has room for more."""
        if rows <= self._most:
            return
        before, self._most = self._most, min(MOST_DRAFTS, 2 * self._most + 1)
        try:
            make_room()
        except BudgetError:
            self._most = before

    def close(self) -> None:
        self._drafting, self.histories = None, ()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._drafting = None
            self._engine.observer.warn(f"The drafter failed ({error}), so there are none.")
