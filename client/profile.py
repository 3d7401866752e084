"""Where a pass's seconds and bytes go."""

import enum
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field


class Phase(enum.StrEnum):
    SPINE_WAIT = "waiting for spine"
    EXPERT_WAIT = "waiting for experts"
    ATTENTION = "attention"
    EXPERTS = "experts"
    """The routed and the shared ones, with the router; and a dense layer's feed-forward."""
    HEAD = "head"
    OTHER = "other"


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
        self.start(Profile())

    def start(self, profile: Profile) -> None:
        self._profile = profile
        self._phase = Phase.OTHER
        self._since = time.perf_counter()

    def switch(self, phase: Phase) -> Phase:
        """Returns the phase that ends, to switch back to."""
        now, ended = time.perf_counter(), self._phase
        self._profile.seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended

    def count(self, size: int) -> None:
        self._profile.bytes[self._phase] += size
