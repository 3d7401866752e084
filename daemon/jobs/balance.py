"""Moves a model's units to the drives that should hold them, never dropping the last copy."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.surplus import SpareRoom, drop_surplus
from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.placement import Site, place
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import attempt
from deltafin.tiers.sources.repo import RepoSource

HOME_SHARE, ADDED_SHARE = 0.5, 0.9
"""Of the room that is left on a drive, what replicas may take."""


class Placement:
    """Where the stored and the `coming` units of a model are to lie."""

    def __init__(
        self,
        model: OpenModel,
        replicas: Replicas,
        drives: Sequence[Drive],
        others: SpareRoom,
        coming: Mask | None = None,
        spare: int = 0,
    ) -> None:
        """Its first copies may displace the replicas of `others`."""
        self._model, self._replicas, self._others = model, replicas, others
        units = replicas.mask() if coming is None else replicas.mask() | coming
        for drive in drives:
            if drive.state == "read-only":
                units &= ~replicas.held(drive)  # They stay where they are.
        sharers = Counter(drive.space.device for drive in drives if drive.takes(0, True))
        sites = [_site(replicas, drive, sharers[drive.space.device], others) for drive in drives]
        masks = place(units, model.heat.values.ravel(), sites, spare)
        self.targets = dict(zip(drives, masks, strict=True))
        self.room = sum(max(0, site.room) for site in sites)
        """For this model, with what it takes now."""
        self.displaced = sum(
            max(0, int(site.sizes @ mask) - site.room + others.size_on(drive))
            for (drive, mask), site in zip(self.targets.items(), sites, strict=True)
        )
        self.to_copy = sum(
            int(replicas.sizes @ (mask & ~site.held & replicas.mask()))
            for site, mask in zip(sites, masks, strict=True)
        )
        """The bytes that `apply` writes."""
        self.lacking = 0
        """The bytes to free so that all fits."""
        if (homeless := units & ~np.any(masks, axis=0)).any():
            needed = sum(int(site.sizes @ mask) for site, mask in zip(sites, masks, strict=True))
            sizes = max(sites, key=lambda site: site.room).sizes
            # Below the floor, freeing starts with what is missing of the floor.
            debt = max(0, -max(drive.space.room for drive in drives))
            scattered = int(sizes @ homeless) * (len(drives) > 1)
            self.lacking = max(1, needed + int(sizes @ homeless) - self.room + debt, scattered)

    def drives_of(self, unit: int) -> list[Drive]:
        return [drive for drive, mask in self.targets.items() if mask[unit]]

    def takers_of(self, unit: int) -> list[Drive]:
        """For a unit that is yet to be stored: its drives, once they have room, or else any."""
        size, free_on = self._replicas.file_size(unit), self._others.free_on
        takers = [drive for drive in self.drives_of(unit) if free_on(drive, size)]
        if not (takers or self._replicas.choose(unit)):
            return list(itertools.islice((d for d in self.targets if free_on(d, size)), 1))
        return takers

    def apply(self, job: JobContext) -> list[str]:
        """Moves what is stored. Returns what went wrong with single units."""
        sizes, notes = self._replicas.sizes, list[str]()
        left = self._misplaced()
        count = job.counter("Moving units between drives", int(sizes[left].sum()))

        def move(unit: int, below_floor: bool = False) -> None:
            if self._move(unit, job.buffer(self._model.slot_size), notes, below_floor):
                count(int(sizes[unit]))

        # One drive's room may come only with the moves from it, so this goes in rounds.
        while left:
            job.each(left, move, READERS)
            before, left = left, self._misplaced()
            if left == before:
                move(left[0], below_floor=True)  # Two full drives can only swap through the floor.
                if (left := self._misplaced()) == before:
                    break
        return list(dict.fromkeys(notes))

    def _misplaced(self) -> list[int]:
        replicas = self._replicas
        differs = [
            replicas.held(drive) != mask
            for drive, mask in self.targets.items()
            if drive.is_up and drive.state != "read-only"
        ]
        has_place = np.any(list(self.targets.values()), axis=0)
        return list(np.flatnonzero(np.any(differs, axis=0) & has_place & replicas.mask()).tolist())

    def _move(self, unit: int, slot: memoryview, notes: list[str], below_floor: bool) -> bool:
        replicas, targets = self._replicas, self.drives_of(unit)
        size = replicas.file_size(unit)
        lacking = [drive for drive in targets if not replicas.held(drive)[unit]]
        takers = [
            drive
            for drive in lacking
            if self._others.free_on(drive, size) or drive.takes(size, below_floor)
        ]
        remedy = "mend that, and run the command again. Nothing is lost."
        with attempt("write to", remedy, "a drive"):
            if takers and (starts := replicas.read(unit, slot, notes)):
                for drive in takers:
                    replicas.copy_to(drive, unit, slot, starts)
            drop_surplus(replicas, unit, set(self.targets) - set(targets), targets, slot, notes)
        return set(replicas.holders(unit)) == set(targets)


def _site(replicas: Replicas, drive: Drive, sharers: int, others: SpareRoom) -> Site:
    """Folders on one file system share its room."""
    sizes, held = drive.space.taken(replicas.sizes), replicas.held(drive).copy()
    room = int(sizes @ held) + max(0, drive.space.room) // sharers if drive.takes(0, True) else 0
    # The home's disk is also there for everything else that its owner does.
    share = HOME_SHARE if drive.is_home else ADDED_SHARE
    yielded = others.size_on(drive) * drive.takes(0, True)
    margin = drive.space.floor // max(1, sharers)
    return Site(drive.speed, room + yielded, sizes, held, share, margin, yielded)


def spare_experts(source: RepoSource, cap: int | None, coming: Mask, wanted: Mask) -> int:
    """How many of the wanted experts may yet be fetched on demand."""
    catalog = source.catalog
    absent = int((wanted & ~(source.local() | coming) & catalog.is_of(Kind.EXPERT)).sum())
    if cap is None:
        return absent
    sizes = source.replicas.sizes
    stored = int(sizes @ (source.replicas.mask() | coming))
    return min(absent, max(0, cap - stored) // catalog.mean_size(Kind.EXPERT, sizes))


def in_experts(replicas: Replicas, size: int) -> int:
    return -(-size // replicas.catalog.mean_size(Kind.EXPERT, replicas.sizes))
