"""Decides which guesses are worth a read, from their precision and the idle time. No I/O."""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from deltafin.tiers.sources.source import Tier

MEMORY = 200
"""About how many of its latest guesses a precision stands for, and how many reads a timing."""
_KEPT, _CREEP = 1 - 1 / MEMORY, 1 + 4 / MEMORY
WASTE = 0.5
"""In reads, what a wrong guess costs even in idle time: its checksum, and the expert it evicts."""
MOST_SPARE = 32.0
MOST_IN_VAIN = 8
"""Downloads in a row. A precision would take hundreds to notice that the prompt has changed."""


class Basis(enum.StrEnum):
    LOOKAHEAD = "lookahead"
    TRACES = "traces"


class Guess(NamedTuple):
    unit: int
    basis: Basis
    rank: int
    tier: Tier
    """Where the unit was when it was guessed."""


@dataclass
class Score:
    right: float = 0
    judged: float = 0


class Precision:
    """Every guess is judged, whether or not it was read, so measuring costs no drive time."""

    def __init__(self) -> None:
        self.totals: dict[Basis, dict[int, Score]] = {basis: defaultdict(Score) for basis in Basis}
        # By tier too: an expert that has never been fetched is seldom the right one.
        self._recent: dict[tuple[Basis, int, Tier], Score] = defaultdict(Score)
        self.downloads_left = MOST_IN_VAIN
        """Until a guess of a remote expert is right again."""

    def judge(self, guesses: Iterable[Guess], needed: Collection[int]) -> None:
        for unit, basis, rank, tier in guesses:
            is_right = unit in needed
            if is_right and tier is Tier.REMOTE:
                self.downloads_left = MOST_IN_VAIN
            total, recent = self.totals[basis][rank], self._recent[basis, rank, tier]
            total.right, total.judged = total.right + is_right, total.judged + 1
            recent.right, recent.judged = recent.right * _KEPT + is_right, recent.judged * _KEPT + 1

    def of(self, guess: Guess) -> float:
        """Zero until a guess of its kind has been right."""
        score = self._recent[guess[1:]]
        return score.right / (score.judged + 1)


class Timing:
    """How long one tier's reads take, and for how long it could have run more than were needed."""

    def __init__(self) -> None:
        self.needed: dict[object, float] = {}
        self.guessed: dict[object, float] = {}
        """The reads under way, and when each began."""
        self._idle_s = self._since = 0.0
        self._reads = self._active_s = self._busy_s = 0.0
        self._shortest_s = math.inf

    @property
    def width(self) -> float:
        """How many reads run at once for the price of one.

        It is 1 where bandwidth is the limit, and grows where the time goes in latency.
        """
        return max(1.0, self._shortest_s * self._reads / self._active_s) if self._reads else 1.0

    def begin(self, read: object, is_needed: bool, now: float) -> None:
        """Also for a guess that has become needed."""
        self._advance(now)
        began = self.guessed.pop(read, now)
        (self.needed if is_needed else self.guessed).setdefault(read, began)

    def end(self, read: object, now: float, has_run: bool) -> None:
        self._advance(now)
        took = now - (self.needed if read in self.needed else self.guessed).pop(read)
        if has_run and took > 0:
            self._shortest_s = min(took, self._shortest_s * _CREEP)
            self._reads = self._reads * _KEPT + 1
            self._active_s *= _KEPT
            self._busy_s *= _KEPT

    def idle_s(self, now: float) -> float:
        """In all, so far."""
        self._advance(now)
        return self._idle_s

    def reads_in(self, idle_s: float) -> float:
        return idle_s * self._reads / self._busy_s if self._reads else 0.0

    def _advance(self, now: float) -> None:
        if now <= self._since:
            return
        passed, self._since, width = now - self._since, now, self.width
        running = len(self.needed) + len(self.guessed)
        self._idle_s += passed * max(0, width - len(self.needed))
        self._active_s += passed * min(1, running)
        self._busy_s += passed * min(width, running)


def depth(precisions: Sequence[float], spare: float) -> int:
    """How many of a tier's guesses to read, best first, if `spare` reads fit in its idle time.

    Of a read, the part that falls in idle time is gained if the guess is right, and the rest is
    lost if it is wrong. Idle times vary, and are taken to be distributed exponentially.
    """
    for place, precision in enumerate(precisions):
        hidden = spare and spare * (math.exp(-place / spare) - math.exp(-(place + 1) / spare))
        if precision * hidden <= (1 - precision) * (1 - hidden + WASTE):
            return place
    return len(precisions)


@dataclass
class Guesser:
    """One client's guesses, each of which is for the layer that it comes to next."""

    precision: Precision
    timings: dict[Tier, Timing]
    _target: int | None = None
    _guesses: list[Guess] = field(default_factory=list)
    _idle_s: dict[Tier, float] = field(default_factory=dict)
    _spare: dict[tuple[int, Tier], float] = field(default_factory=dict)
    """By layer: the head lies before the first, and some have no attention to speak of."""

    def arrive(self, layer: int, needed: Collection[int], now: float) -> None:
        """The client has routed `layer`, which shows what the guesses were worth."""
        is_expected = layer == self._target
        if is_expected:
            self.precision.judge(self._guesses, needed)
        for tier, timing in self.timings.items():
            idle_s = timing.idle_s(now)
            if is_expected:
                spare = min(timing.reads_in(idle_s - self._idle_s[tier]), MOST_SPARE)
                self._spare[layer, tier] = (3 * self._spare.get((layer, tier), spare) + spare) / 4
            self._idle_s[tier] = idle_s
        self._target, self._guesses = None, []

    def choose(
        self, layer: int, ahead: list[Guess], traced: Callable[[], list[Guess]]
    ) -> list[Guess]:
        """What to read for `layer`, best first. Traces fill the time that lookahead leaves."""
        self._target, self._guesses = layer, ahead
        if not ahead or self._has_time_left(layer, ahead):
            known = {guess.unit for guess in ahead}
            self._guesses = ahead + [guess for guess in traced() if guess.unit not in known]
        chosen = []
        for tier in self.timings:
            ranked = [guess for guess in self._guesses if guess.tier is tier]
            ranked.sort(key=self.precision.of, reverse=True)
            precisions = [self.precision.of(guess) for guess in ranked]
            count = depth(precisions, self._spare_before(layer, tier))
            if tier is Tier.REMOTE:
                count = min(count, self.precision.downloads_left)
                self.precision.downloads_left -= count
            chosen += ranked[:count]
        return chosen

    def _spare_before(self, layer: int, tier: Tier) -> float:
        return self._spare.get((layer, tier), 0.0)

    def _has_time_left(self, layer: int, guesses: list[Guess]) -> bool:
        absent = sum(guess.tier is not Tier.MEMORY for guess in guesses)
        return any(self._spare_before(layer, tier) > absent + 1 for tier in self.timings)
