"""How long drafts are: a draft token joins a pass only if it should raise the tokens a second.

Costs are in passes of one row. Everything is measured, and nothing here does I/O.
"""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from deltafin.client.drafts.drafter import DraftToken

MOST_DRAFTS = 63
SHORT_DRAFTS = 15
"""A request's drafts grow beyond this only once they are accepted whole, since rows take memory."""
WIDE = SHORT_DRAFTS + 1
FIRST_ROW_COST = 0.35
LEAST_ROW_COST = 0.02
STALE_PASSES = 100
"""After this many without a new measure of a row's cost, the draft length is changed to get one.

A pass also goes without drafts after so much time, since only it shows what wide ones cost.
"""
CAUTION = 1.1
"""Timings are noisy, and a draft that barely pays is not worth the risk."""
FADING = 0.96
BELIEF = 3
"""A drafter's own chance counts as this many trials, and fades as they do."""
PROBING = 0.02
"""The part of the time that may go to draft tokens that are not expected to pay."""


@dataclass
class PassEstimate:
    """A pass that is being planned."""

    rows: int
    tokens: float
    """Expected of it."""
    drafting_s: float = 0.0


@dataclass
class Draft:
    ids: list[int] = field(default_factory=list)
    tokens: list[DraftToken] = field(default_factory=list)
    """These may go one beyond `ids`. The pass then tells for nothing whether that was right."""


@dataclass
class _Acceptance:
    right: float = 0.0
    trials: float = 0.0
    trust: float = BELIEF

    def add(self, is_right: bool) -> None:
        self.right, self.trials = self.right * FADING + is_right, self.trials * FADING + 1
        self.trust *= FADING

    def chance(self, belief: float) -> float:
        return (self.right + self.trust * belief) / (self.trials + self.trust)


class DraftLength:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.row_cost = FIRST_ROW_COST
        """What each further row adds to a pass."""
        self._wide_costs: deque[float] = deque(maxlen=9)
        """The same beyond a short draft, where a row finds most of its experts read already."""
        self._clock = clock
        self._by_tenth: dict[int, _Acceptance] = defaultdict(_Acceptance)
        # These two are for a draft's first token, and for its later ones.
        self._records = _Acceptance(), _Acceptance()
        self._token_s: dict[bool, float] = {}
        self._credit_s = 0.0
        self._pass_s = math.inf
        self._unmeasured, self._widest, self._spent = 0, 1, 0.0
        self._passes: deque[tuple[int, float]] = deque(maxlen=4)
        self._costs = deque([FIRST_ROW_COST], maxlen=21)

    def draft(self, proposed: Iterator[DraftToken], most: int, tally: PassEstimate) -> Draft:
        """Takes as many of the tokens as pay, up to `most`, and adds them to the tally."""
        draft, reach, least_rate = Draft(), 1.0, tally.tokens / self._cost(tally.rows)
        # Not far beyond what has been measured, which also gives each width a pass to compare with.
        most = min(most, MOST_DRAFTS, 2 * self._widest - 1)
        while max(self._unmeasured, self._spent) < STALE_PASSES and len(draft.ids) < most:
            spent = self._cost(tally.rows) + tally.drafting_s / self._pass_s
            rate = max(least_rate, tally.tokens / spent)
            drafted = self._ask(
                proposed, bool(draft.ids), reach / rate, self._next_cost(tally.rows)
            )
            if drafted is None:
                break
            tally.drafting_s += self._token_s[bool(draft.ids)]
            draft.tokens.append(drafted)
            reach *= self._by_tenth[_tenth(drafted)].chance(drafted.chance)
            if reach <= rate * self._next_cost(tally.rows):
                break
            draft.ids.append(drafted.token)
            tally.rows, tally.tokens = tally.rows + 1, tally.tokens + reach
        return draft

    def note_tokens(self, draft: Draft, tokens: Sequence[int]) -> None:
        """`tokens` are those that really followed."""
        for place, (drafted, token) in enumerate(zip(draft.tokens, tokens, strict=False)):
            for record in (self._by_tenth[_tenth(drafted)], self._records[place > 0]):
                record.add(drafted.token == token)
            if drafted.token != token:
                return

    def note_pass(self, rows: int, seconds: float) -> None:
        """Compares only passes that are close in time, since the cache warms and loads vary."""
        most_s = max([seconds, *self._token_s.values()])
        self._credit_s = min(self._credit_s + PROBING * seconds, most_s)
        unlike = [past for past in self._passes if max(past[0], rows) >= 1.5 * min(past[0], rows)]
        self._passes.append((rows, seconds))
        self._unmeasured, self._widest = self._unmeasured + 1, max(self._widest, rows)
        is_plain = rows == 1 or self._spent >= STALE_PASSES
        self._spent = 0.0 if is_plain else self._spent + self._cost(rows)
        if unlike:
            short, long = sorted([unlike[-1], (rows, seconds)])
            if long[0] <= WIDE:
                self._costs.append(_row_cost(short, long))
            elif (cost := self._wide_cost(short, long)) <= self.row_cost:
                self._wide_costs.append(cost)
            else:
                # A later row cannot cost more than an earlier one, so both were taken too low.
                self._costs += [_row_cost(short, long)] * (len(self._costs) if short[0] == 1 else 1)
                self._wide_costs.clear()
            self._unmeasured = 0
        elif self._unmeasured > STALE_PASSES:
            # Even a pass without drafts was like the others, so the cost may be what stops them.
            self._costs = deque([min(self.row_cost, FIRST_ROW_COST)], self._costs.maxlen)
            self._unmeasured, self._widest = 0, rows
            self._wide_costs.clear()
        self.row_cost = max(LEAST_ROW_COST, CAUTION * statistics.median(self._costs))
        self._pass_s = seconds / self._cost(rows)

    def _cost(self, rows: int) -> float:
        wide = max(0, rows - WIDE)
        return 1 + self.row_cost * (rows - wide - 1) + (wide and wide * self._next_cost(WIDE))

    def _next_cost(self, rows: int) -> float:
        if rows < WIDE or not self._wide_costs:
            return self.row_cost
        measured = CAUTION * statistics.median(self._wide_costs)
        return min(self.row_cost, max(LEAST_ROW_COST, measured))

    def _wide_cost(self, short: tuple[int, float], long: tuple[int, float]) -> float:
        """The one that makes the two passes' costs stand as their seconds do."""
        ratio = long[1] / short[1]
        rows = long[0] - WIDE - ratio * max(0, short[0] - WIDE)
        cost = ratio * self._cost(min(short[0], WIDE)) - self._cost(WIDE)
        return cost / rows if rows > 0 else 1.0

    def _ask(
        self, proposed: Iterator[DraftToken], is_later: bool, worth: float, cost: float
    ) -> DraftToken | None:
        """`worth` is what a right token would save, and `cost` what its row adds."""
        usual_s = self._token_s.get(is_later, 0.0)
        gain_s = (worth * self._records[is_later].chance(0.5) - cost) * self._pass_s
        is_probe = gain_s < usual_s
        if is_probe and self._credit_s < usual_s:
            return None
        started = self._clock()
        drafted = next(proposed, None)
        seconds = self._clock() - started
        self._credit_s -= seconds * (is_probe and is_later in self._token_s)
        # Near the least, since a drafter that has been idle first has to catch up.
        self._token_s[is_later] = min(seconds, 1.05 * self._token_s.get(is_later, seconds))
        return drafted


def _row_cost(short: tuple[int, float], long: tuple[int, float]) -> float:
    """From two passes' rows and seconds."""
    row_s = (long[1] - short[1]) / (long[0] - short[0])
    one_s = short[1] - row_s * (short[0] - 1)
    return row_s / one_s if one_s > 0 else 1.0


def _tenth(drafted: DraftToken) -> int:
    """Near certainty has a record of its own, since only that makes a wide draft pay."""
    return 10 if drafted.chance >= 0.99 else int(10 * drafted.chance)
