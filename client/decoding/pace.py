"""How long drafts are: a guess joins a pass only if it should raise the tokens a second.

Costs are in passes of one row. Everything is measured, and nothing here does I/O.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from deltafin.client.decoding.drafter import Guess

MOST_DRAFTS = 15
FIRST_ROW_COST = 0.35
MEMORY_PASSES = 200
"""A cost that ended all drafting is forgotten after this many, and so is measured again."""
FADING = 0.96
BELIEF = 3
"""A drafter's own chance counts as this many trials."""
PROBING = 0.02
"""The part of the time that may go to guesses that are not expected to pay."""


@dataclass
class Tally:
    """A pass that is being planned."""

    rows: int
    tokens: float
    """Expected of it."""


@dataclass
class Draft:
    ids: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    """These may go one beyond `ids`. The pass then tells for nothing whether that was right."""


@dataclass
class _Record:
    right: float = 0.0
    trials: float = 0.0

    def add(self, is_right: bool) -> None:
        self.right, self.trials = self.right * FADING + is_right, self.trials * FADING + 1

    def chance(self, belief: float) -> float:
        return (self.right + BELIEF * belief) / (self.trials + BELIEF)


class Pace:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.row_cost = FIRST_ROW_COST
        """What each further row adds to a pass."""
        self._clock = clock
        self._by_tenth: dict[int, _Record] = defaultdict(_Record)
        # These two are for a draft's first guess, and for its later ones.
        self._records = _Record(), _Record()
        self._guess_s: dict[bool, float] = {}
        self._credit_s = 0.0
        self._passes = 0
        self._last: tuple[int, float] | None = None
        self._costs: deque[tuple[int, float]] = deque(maxlen=16)

    def draft(self, guesses: Iterator[Guess], most: int, tally: Tally) -> Draft:
        """Takes as many guesses as pay, up to `most`, and adds them to the tally."""
        draft, reach = Draft(), 1.0
        while len(draft.ids) < min(most, MOST_DRAFTS):
            rate = tally.tokens / self._cost(tally.rows)
            guess = self._ask(guesses, bool(draft.ids), reach / rate)
            if guess is None:
                break
            draft.guesses.append(guess)
            reach *= self._by_tenth[_tenth(guess)].chance(guess.chance)
            if reach <= rate * self.row_cost:
                break
            draft.ids.append(guess.token)
            tally.rows, tally.tokens = tally.rows + 1, tally.tokens + reach
        return draft

    def note_tokens(self, draft: Draft, tokens: Sequence[int]) -> None:
        """`tokens` are those that really followed."""
        for place, (guess, token) in enumerate(zip(draft.guesses, tokens, strict=False)):
            for record in (self._by_tenth[_tenth(guess)], self._records[place > 0]):
                record.add(guess.token == token)
            if guess.token != token:
                return

    def note_pass(self, rows: int, seconds: float) -> None:
        """Compares each pass with the one before, since the cache warms and the load varies."""
        self._passes += 1
        self._credit_s = min(
            self._credit_s + PROBING * seconds, max(seconds, *self._guess_s.values(), 0)
        )
        if self._last and self._last[0] != rows:
            ratio = seconds / self._last[1]
            spread = (rows - 1) - ratio * (self._last[0] - 1)
            is_bounded = spread * (rows - self._last[0]) > 0
            self._costs.append((self._passes, (ratio - 1) / spread if is_bounded else 1.0))
        self._last = rows, seconds
        recent = [cost for when, cost in self._costs if when > self._passes - MEMORY_PASSES]
        self.row_cost = min(1.0, max(0.02, statistics.median([FIRST_ROW_COST] * 2 + recent)))

    def _cost(self, rows: int) -> float:
        return 1 + self.row_cost * (rows - 1)

    def _ask(self, guesses: Iterator[Guess], is_later: bool, worth: float) -> Guess | None:
        """`worth` is what a right guess would save."""
        usual_s = self._guess_s.get(is_later, 0.0)
        pass_s = self._last[1] / self._cost(self._last[0]) if self._last else 0.0
        gain_s = (worth * self._records[is_later].chance(0.5) - self.row_cost) * pass_s
        is_probe = gain_s < usual_s
        if is_probe and self._credit_s < usual_s:
            return None
        started = self._clock()
        guess = next(guesses, None)
        seconds = self._clock() - started
        self._credit_s -= seconds * (is_probe and is_later in self._guess_s)
        # Near the least, since a drafter that has been idle first has to catch up.
        self._guess_s[is_later] = min(seconds, 1.05 * self._guess_s.get(is_later, seconds))
        return guess


def _tenth(guess: Guess) -> int:
    return int(10 * guess.chance)
