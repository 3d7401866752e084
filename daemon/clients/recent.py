"""What was read, used and routed in the last seconds. No I/O."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

RATES_S = 2.0
USES_S = 10.0
"""Longer, since one layer of a large model can compute for seconds."""
ROUTED_S = 3.0


class Window:
    """The growth of some counters over the last `span_s`."""

    def __init__(self, span_s: float) -> None:
        self._span_s = span_s
        self._samples: deque[tuple[float, dict[str, int]]] = deque()

    def note(self, now: float, totals: Mapping[str, int]) -> None:
        samples = self._samples
        if not samples:
            samples.append((now, {}))  # Counters begin at zero.
        samples.append((now, dict(totals)))
        while samples[1][0] <= now - self._span_s:
            samples.popleft()

    def growth(self) -> dict[str, int]:
        if not self._samples:
            return {}
        (_, first), (_, last) = self._samples[0], self._samples[-1]
        # A drive that is added again counts anew.
        return {key: max(0, total - first.get(key, 0)) for key, total in last.items()}

    def rates(self) -> dict[str, float]:
        seconds = self._samples[-1][0] - self._samples[0][0] if self._samples else 0.0
        return {key: grown / max(seconds, self._span_s) for key, grown in self.growth().items()}


class RecentWork:
    def __init__(self) -> None:
        self.tiers, self.drives = Window(RATES_S), Window(RATES_S)
        self._uses: dict[str, Window] = defaultdict(lambda: Window(USES_S))
        self._routed: dict[str, dict[int, tuple[float, list[int]]]] = defaultdict(dict)

    def count(
        self,
        now: float,
        tiers: Mapping[str, int],
        drives: Mapping[str, int],
        uses: Mapping[str, Mapping[str, int]],
    ) -> None:
        """Takes the totals so far: bytes by tier and by drive, and each model's expert uses."""
        self.tiers.note(now, tiers)
        self.drives.note(now, drives)
        for model, totals in uses.items():
            self._uses[model].note(now, totals)

    def note_routed(self, model: str, routed: Iterable[tuple[int, list[int]]], now: float) -> None:
        self._routed[model].update((layer, (now, experts)) for layer, experts in routed)

    def uses(self, model: str) -> dict[str, int]:
        return self._uses[model].growth()

    def routed(self, model: str, now: float) -> list[tuple[int, list[int]]]:
        layers = sorted(self._routed[model].items())
        return [(layer, experts) for layer, (when, experts) in layers if now - when < ROUTED_S]
