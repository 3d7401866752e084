"""Where a pass's seconds and bytes go."""

import enum
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field


class Phase(enum.StrEnum):
    SPINE_WAIT = "waiting for spine"
    EXPERT_WAIT = "waiting for experts"
    ATTENTION = "attention"
    EXPERTS = "experts"
    """The routed and the shared ones, with the router; and a dense layer's feed-forward."""
    HEAD = "head"
    OTHER = "other"
    OVERHEAD = "engine overhead"
    """The time in a pass in which neither a kernel was computing nor a weight was awaited."""


_WAITS = Phase.SPINE_WAIT, Phase.EXPERT_WAIT


@dataclass
class Profile:
    """The waits count bytes read from drive or remote; the rest, bytes of leased weights used."""

    tokens: int = 0
    seconds: dict[Phase, float] = field(default_factory=lambda: defaultdict(float))
    bytes: Counter[Phase] = field(default_factory=Counter)

    def add(self, other: "Profile") -> None:
        self.bytes.update(other.bytes)
        for phase, seconds in other.seconds.items():
            self.seconds[phase] += seconds

    def per_token(self) -> dict[str, dict[str, float]]:
        tokens = max(1, self.tokens)
        return {
            phase.value: {
                "seconds": self.seconds[phase] / tokens,
                "bytes": round(self.bytes[phase] / tokens),
            }
            for phase in Phase
        }


class Meter:
    """A clock that is in exactly one phase at a time, so the phases add up to the whole."""

    def __init__(self) -> None:
        self.busy_s: Callable[[], float] = time.perf_counter
        """A clock that runs only while the back end computes."""
        self.start(Profile())

    def start(self, profile: Profile) -> None:
        self._seconds, self._bytes = profile.seconds, profile.bytes
        self._phase = Phase.OTHER
        self._since, self._busy_s = time.perf_counter(), self.busy_s()

    def switch(self, phase: Phase) -> Phase:
        """Returns the phase that ends, to switch back to."""
        now, busy_s, ended = time.perf_counter(), self.busy_s(), self._phase
        passed = now - self._since
        own = passed if ended in _WAITS else min(passed, busy_s - self._busy_s)
        self._seconds[ended] += own
        self._seconds[Phase.OVERHEAD] += passed - own
        self._phase, self._since, self._busy_s = phase, now, busy_s
        return ended

    def count(self, size: int, phase: Phase | None = None) -> None:
        self._bytes[phase or self._phase] += size
