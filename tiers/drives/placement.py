"""Decides which drives hold which of a model's units. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices

TOLERANCE = 1.1
"""A drive keeps this much more than its share, so that noise in a speed moves nothing."""


@dataclass(frozen=True)
class Site:
    """A drive, as one model sees it."""

    speed: float
    room: int
    """What it may hold of the model, with what it holds now."""
    sizes: Indices
    """What each unit takes there."""
    held: Mask
    share: float = 0.5
    """Of the room that first copies leave, what replicas may take."""
    margin: int = 0
    """The least of it that they leave, since with less they would have to give way."""


def place(
    units: Mask, heat: npt.NDArray[np.float32], sites: Sequence[Site], spare: int = 0
) -> list[Mask]:
    """For each site, the units that it should hold. Those that fit nowhere are in none.

    `heat` has a value for each expert, and they are the last units. `spare` is how many more
    experts will come, whose room the replicas leave alone.
    """
    first = len(units) - len(heat)
    order = spread(len(units))  # So that each layer uses all drives.
    order = order[units[order]]
    spine, experts = order[order < first], order[order >= first]
    plan, expert_sizes = _Assignment(sites), [int(site.sizes[first:].mean()) for site in sites]

    def appeal(site: int) -> float:
        sizes, held = sites[site].sizes[spine], sites[site].held[spine]
        could = np.searchsorted(sizes.cumsum(), sites[site].room, side="right")
        share = min(1, held.sum() / max(1, could))
        return float(sites[site].speed * TOLERANCE ** (2 * share))

    fastest = sorted(range(len(sites)), key=appeal, reverse=True)
    left = spine
    for site in fastest:
        left = plan.fill(site, _held_first(left, sites[site].held), plan.rooms[site])

    most = [room // size for size, room in zip(expert_sizes, plan.rooms, strict=True)]
    speeds = [site.speed for site in sites]
    shares = _shares(len(experts), speeds, most)
    left = experts
    for site in fastest:
        kept = left[sites[site].held[left]][: min(most[site], int(shares[site] * TOLERANCE))]
        plan.add(site, kept)
        left = left[~plan.masks[site][left]]
        shares[site] -= len(kept)
    for site in fastest:
        count = max(0, shares[site])
        plan.add(site, left[:count])
        left = left[count:]

    most = [room // size for size, room in zip(expert_sizes, plan.rooms, strict=True)]
    for site, coming in enumerate(_shares(spare, speeds, most)):
        room = plan.rooms[site] - coming * expert_sizes[site]
        plan.rooms[site] = min(int(room * sites[site].share), room - sites[site].margin)
        wanted = _held_first(spine, sites[site].held)
        plan.fill(site, wanted[~plan.masks[site][wanted]], plan.rooms[site])
    if len(sites) > 1:
        plan.pair(experts[np.argsort(-heat[experts - first], kind="stable")])
    return plan.masks


class _Assignment:
    def __init__(self, sites: Sequence[Site]) -> None:
        self.masks = [np.zeros_like(site.held) for site in sites]
        self.rooms = [max(0, site.room) for site in sites]
        self._sites = sites

    def add(self, site: int, units: Indices) -> None:
        self.masks[site][units] = True
        self.rooms[site] -= int(self._sites[site].sizes[units].sum())

    def fill(self, site: int, units: Indices, room: int) -> Indices:
        """Adds as many as fit, and gives the rest."""
        count = int(np.searchsorted(self._sites[site].sizes[units].cumsum(), room, side="right"))
        self.add(site, units[:count])
        return units[count:]

    def pair(self, experts: Indices) -> None:
        """Gives each a second copy in turn, while any drive has room.

        A drive's experts have theirs on all the others, so that any of them can relieve it.
        """
        sites, masks = self._sites, np.array(self.masks)[:, experts]
        pairs = [[0] * len(sites) for _ in sites]
        sizes = np.array([site.sizes[experts] for site in sites]).T.tolist()
        held = np.array([site.held[experts] for site in sites]).T.tolist()
        for place, first in enumerate(
            np.where(masks.any(axis=0), masks.argmax(axis=0), -1).tolist()
        ):
            others = [
                n for n, size in enumerate(sizes[place]) if n != first and size <= self.rooms[n]
            ]
            if first < 0 or not others:
                continue
            others = [n for n in others if held[place][n]] or others
            second = min(others, key=lambda n: (pairs[first][n] + 1) / sites[n].speed)
            pairs[first][second] += 1
            self.masks[second][experts[place]] = True
            self.rooms[second] -= sizes[place][second]


def _held_first(units: Indices, held: Mask) -> Indices:
    return units[np.argsort(~held[units], kind="stable")]


def _shares(count: int, speeds: list[float], most: list[int]) -> list[int]:
    """In proportion to the speeds, with what a full drive cannot take going to the others."""
    shares, speed = [0] * len(speeds), sum(speeds)
    for site in sorted(range(len(speeds)), key=lambda site: most[site] / speeds[site]):
        shares[site] = min(most[site], count, round(count * speeds[site] / speed))
        count, speed = count - shares[site], max(speed - speeds[site], 1e-9)
    for site, _ in enumerate(speeds):  # What rounding has left.
        more = min(count, most[site] - shares[site])
        shares[site], count = shares[site] + more, count - more
    return shares
