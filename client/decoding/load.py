"""What a model's passes have lately spent their time on."""

import math
from collections.abc import Mapping

from deltafin.client.profile import Phase, Profile
from deltafin.daemon.protocol.activity import TimeShares

MEMORY_S = 10.0
"""Of passes. What lies further back has largely faded."""

_KINDS = {Phase.SPINE_WAIT: "waiting", Phase.EXPERT_WAIT: "waiting", Phase.OVERHEAD: "overhead"}


class LoadMeter:
    """The generating thread begins the passes, and one other thread measures, even within one."""

    def __init__(self, delivered: Mapping[str, int]) -> None:
        """`delivered` is the store's running count of bytes, by tier."""
        self._delivered = delivered
        self._passes: tuple[dict[str, float], Profile] = _by_kind({}, Profile()), Profile()
        """The seconds of those that are over, and the latest."""
        self._totals = self._read()
        self._recent: dict[str, float] = {}

    def begin_pass(self, profile: Profile) -> None:
        self._passes = _by_kind(*self._passes), profile

    def measure(self) -> TimeShares | None:
        before, self._totals = self._totals, self._read()
        grown = {key: total - before.get(key, 0) for key, total in self._totals.items()}
        kinds = list(self._passes[0])
        kept = math.exp(-sum(grown[kind] for kind in kinds) / MEMORY_S)
        self._recent = {key: self._recent.get(key, 0) * kept + more for key, more in grown.items()}
        if (seconds := sum(self._recent[kind] for kind in kinds)) <= 0:
            return None
        shares = {key: value / seconds for key, value in self._recent.items()}
        return TimeShares(**{kind: shares.pop(kind) for kind in kinds}, rates=shares)

    def forget(self) -> None:
        """The next request may be limited by something else."""
        self._totals, self._recent = self._read(), {}

    def _read(self) -> dict[str, float]:
        return _by_kind(*self._passes) | dict(self._delivered)


def _by_kind(earlier: dict[str, float], profile: Profile) -> dict[str, float]:
    seconds = {"waiting": 0.0, "computing": 0.0, "overhead": 0.0} | earlier
    for phase, spent in profile.seconds.copy().items():
        seconds[_KINDS.get(phase, "computing")] += spent
    return seconds
