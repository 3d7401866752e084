"""Decides which drives hold which of a model's units. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices

TOLERANCE = 1.1
"""A drive keeps this much more than its share, so that noise in a speed moves nothing."""
MOST_ROUNDS = 8
USEFUL = 4
"""A drive gets at most so many times its share by speed: it would never be asked for more."""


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
    yielded: int = 0
    """The part of `room` that other models' replicas take, and give up only to first copies."""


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
    fastest = _by_appeal(spine, sites)
    # Replicas can make another site the spine's first, and the next rebalancing must find no work.
    for _ in range(MOST_ROUNDS):
        masks = _placed(spine, experts, heat, sites, fastest, spare)
        sites = [replace(site, held=mask) for site, mask in zip(sites, masks, strict=True)]
        before, fastest = fastest, _by_appeal(spine, sites)
        if fastest == before:
            break
    return masks


def _by_appeal(spine: Indices, sites: Sequence[Site]) -> list[int]:
    """The fastest first, but one that has the spine already comes before one a little faster."""

    def appeal(site: int) -> float:
        sizes, held = sites[site].sizes[spine], sites[site].held[spine]
        could = np.searchsorted(sizes.cumsum(), sites[site].room, side="right")
        share = min(1, held.sum() / max(1, could))
        return float(sites[site].speed * TOLERANCE ** (2 * share))

    return sorted(range(len(sites)), key=appeal, reverse=True)


def _placed(
    spine: Indices,
    experts: Indices,
    heat: npt.NDArray[np.float32],
    sites: Sequence[Site],
    fastest: list[int],
    spare: int,
) -> list[Mask]:
    first = len(sites[0].sizes) - len(heat)
    # A vision tower has no experts, and counts what is `spare` in bytes.
    expert_sizes = [int(site.sizes[first:].mean()) if len(heat) else 1 for site in sites]
    plan = _Assignment(sites)
    left = spine
    for number in fastest:
        left = plan.fill(number, _held_first(left, sites[number].held), plan.rooms[number])

    most = [room // size for size, room in zip(expert_sizes, plan.rooms, strict=True)]
    speeds = [site.speed for site in sites]
    shares = _shares(len(experts), speeds, most)
    coming = _shares(
        spare, speeds, [count - share for count, share in zip(most, shares, strict=True)]
    )
    limits = []
    for number, (site, size) in enumerate(zip(sites, expert_sizes, strict=True)):
        before, share = plan.rooms[number], shares[number]
        left_over = before - (share + coming[number]) * size - site.yielded
        # What is there may take more, or two models would take turns at the room.
        room, kept = (
            min(int(left_over * site.share * more), left_over - site.margin) for more in (1, 1.5)
        )
        wanted = spine[~plan.masks[number][spine]]
        plan.fill(number, wanted[site.held[wanted]], kept)
        plan.fill(number, wanted[~site.held[wanted]], room - (before - plan.rooms[number]))
        useful = max(share, int(len(experts) * USEFUL * site.speed / sum(speeds)))
        counts = (max(0, each - (before - plan.rooms[number])) // size for each in (room, kept))
        new, old = (min(useful, share + count) for count in counts)
        limits.append(_Limits(share, plan.rooms[number] // size, new, old))

    held = np.array([site.held[experts] for site in sites])
    copies = _copies(held, heat[experts - first], speeds, limits, fastest)
    for mask, has_copy in zip(plan.masks, copies, strict=True):
        mask[experts[has_copy]] = True
    return plan.masks


class _Limits(NamedTuple):
    """Of one site, in experts."""

    share: int
    """Of the first copies."""
    room: int
    with_new_replicas: int
    with_held_replicas: int


def _copies(
    held: Mask,
    heat: npt.NDArray[np.float32],
    speeds: list[float],
    limits: list[_Limits],
    fastest: list[int],
) -> Mask:
    """[sites, experts], as near to what is `held` as the tolerance allows."""
    shares, rooms, new_caps, caps = map(list, zip(*limits, strict=True))
    # What each site would hold if all were placed anew.
    blank = np.zeros_like(held)
    fresh = _first_copies(blank, shares, shares, fastest)
    _add_second_copies(fresh, blank, heat, speeds, caps, caps)
    aims: list[int] = fresh.sum(axis=1).tolist()
    kept = [min(room, int(aim * TOLERANCE)) for room, aim in zip(rooms, aims, strict=True)]
    new, old = list(map(min, aims, new_caps)), list(map(min, kept, caps))
    # Until it stands, or the next rebalancing would move what this one has just written.
    for _ in range(MOST_ROUNDS):
        copies = _first_copies(held, shares, kept, fastest)
        _add_second_copies(copies, held, heat, speeds, new, old)
        if np.array_equal(copies, held):
            break
        held = copies
    return held


def _first_copies(held: Mask, shares: list[int], most_kept: list[int], fastest: list[int]) -> Mask:
    copies, left = np.zeros_like(held), np.argsort(held.sum(axis=0) > 1, kind="stable")
    for site in fastest:
        copies[site, left[held[site, left]][: most_kept[site]]] = True
        left = left[~copies[site, left]]
    for site in fastest:
        count = max(0, shares[site] - int(copies[site].sum()))
        copies[site, left[:count]], left = True, left[count:]
    return copies


def _add_second_copies(
    copies: Mask,
    held: Mask,
    heat: npt.NDArray[np.float32],
    speeds: list[float],
    aims: list[int],
    most_kept: list[int],
) -> None:
    """The hottest first. A site's experts have theirs on all others, so that any can relieve it."""
    if len(speeds) == 1:
        return
    sites, spare = range(len(speeds)), held & ~copies
    has_one = spare.any(axis=0)
    order = np.lexsort((~has_one, -heat * TOLERANCE**has_one))
    counts, pairs = copies.sum(axis=1).tolist(), [[0] * len(speeds) for _ in sites]
    firsts, there = copies.argmax(axis=0).tolist(), spare.T.tolist()
    for expert in order[copies[:, order].any(axis=0)].tolist():
        first = firsts[expert]
        found = [n for n in sites if there[expert][n] and counts[n] < most_kept[n]]
        if found := found or [n for n in sites if n != first and counts[n] < aims[n]]:
            second = min(found, key=lambda n: (pairs[first][n] + 1) / speeds[n])
            pairs[first][second] += 1
            counts[second] += 1
            copies[second, expert] = True


class _Assignment:
    def __init__(self, sites: Sequence[Site]) -> None:
        self.masks = [np.zeros_like(site.held) for site in sites]
        self.rooms = [max(0, site.room) for site in sites]
        self._sites = sites

    def fill(self, site: int, units: Indices, room: int) -> Indices:
        """Adds as many as fit, and gives the rest."""
        count = int(np.searchsorted(self._sites[site].sizes[units].cumsum(), room, side="right"))
        self.masks[site][units[:count]] = True
        self.rooms[site] -= int(self._sites[site].sizes[units[:count]].sum())
        return units[count:]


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
