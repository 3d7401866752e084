"""Shares time between requests: one that is ahead of the others waits for them. No I/O."""

from collections.abc import Hashable, Iterable, Mapping

LEAD_S = 0.5
"""A prompt may be so far ahead. With less, passes would part for no gain that anyone notices."""
COMPANION = 8
"""It also stays with one that is due and has this part of its rows, since they share most reads."""


class FairShare:
    """Each request has a clock, which runs while its rows are computed."""

    def __init__(self) -> None:
        self._used: dict[Hashable, float] = {}
        self._least = 0.0

    def begin(self, running: Iterable[Hashable]) -> None:
        """One that is new, or was parked, starts level with the one that has had least."""
        known = {each: self._used.get(each) for each in running}
        self._least = min((used for used in known.values() if used is not None), default=0.0)
        self._used = {each: self._least if used is None else used for each, used in known.items()}

    def charge(self, rows: Mapping[Hashable, int], seconds: float) -> None:
        """For work that they shared. A few rows beside many cost next to nothing."""
        most = max(rows.values())
        for each, count in rows.items():
            self._used[each] += seconds * count / most
        self._least = min(self._used.values())

    def __len__(self) -> int:
        return len(self._used)

    def used(self, request: Hashable) -> float:
        return self._used[request]

    def is_due(self, request: Hashable) -> bool:
        return self._used[request] <= self._least + LEAD_S

    def goes_on(self, request: Hashable, rows: Mapping[Hashable, int]) -> bool:
        """`rows` are of all that stand at its layer."""
        return any(self.is_due(each) and COMPANION * n >= rows[request] for each, n in rows.items())
