"""Which absent experts to fetch, in which order, and what that should save. No I/O."""

from dataclasses import dataclass

import numpy as np

from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.sources.repo import MARGIN
from deltafin.warmer.follows import Scores
from deltafin.warmer.traces.records import Ids


@dataclass(frozen=True)
class Ranking:
    experts: Ids
    """Places in the flattened scores, the best first."""
    drop: float
    """The share of the absent experts' coming uses that these are expected to take."""
    replaced: int
    """Stored experts that give way, since the install is at its cap."""
    over_budget: int
    over_cap: int


def rank(
    scores: Scores, heat: Scores, is_local: Mask, most: int | None, room: int | None
) -> Ranking:
    """`most` is the budget and `room` what the cap has left, both in experts.

    An expert without a score is never fetched: that is what a full install is for.
    """
    absent = np.where(is_local, 0, scores)
    wanted = np.argsort(-absent, kind="stable")[: np.count_nonzero(absent)]
    fitting = wanted
    if room is not None and room < len(wanted):
        # Beyond the cap, each takes the place of the coldest if it is clearly hotter.
        coldest = np.sort(heat[is_local])
        rivals = heat[wanted[room : room + len(coldest)]]
        wins = np.logical_and.accumulate(rivals > MARGIN * coldest[: len(rivals)])
        fitting = wanted[: room + int(wins.sum())]
    chosen = fitting[:most]
    replaced = 0 if room is None else max(0, len(chosen) - room)
    lost = float(np.sort(scores[is_local])[:replaced].sum())
    drop = _share(absent, chosen, lost, has_unseen=len(wanted) < int((~is_local).sum()))
    return Ranking(chosen, drop, replaced, len(fitting) - len(chosen), len(wanted) - len(fitting))


def _share(absent: Scores, chosen: Ids, lost: float, has_unseen: bool) -> float:
    if not len(chosen):
        return 0.0
    total = float(absent.sum(dtype=np.float64))
    # Good and Turing: as much will go to experts never seen as went to those seen just once.
    unseen = float(absent[absent < 1.5].sum()) / total if has_unseen else 0.0
    return max(0.0, (1 - unseen) * (float(absent[chosen].sum(dtype=np.float64)) - lost) / total)
