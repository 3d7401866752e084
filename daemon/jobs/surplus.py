"""Deletes copies of units that another drive has too, and makes replicas give way for room."""

import contextlib
import functools
import itertools
import logging
import mmap
import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np

from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.volumes import Space
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import format_need, format_size

log = logging.getLogger(__name__)


def drop_surplus(
    replicas: Replicas,
    unit: int,
    givers: Collection[Drive],
    keepers: Collection[Drive],
    slot: memoryview,
    notes: list[str],
) -> None:
    """Deletes the unit from the `givers`, if one of the `keepers` has it intact."""
    with replicas.dropping(unit):
        holders = replicas.holders(unit)
        surplus = [drive for drive in holders if drive in givers]
        # Read back first: a copy that was only written may be the bad one.
        good = (d for d in holders if d in keepers and replicas.is_good(d, unit, slot, notes, True))
        if surplus and (keeper := next(good, None)):
            replicas.settle(keeper, unit)
            for drive in surplus:
                _refuse_same_file(replicas, unit, drive, keeper)
                _delete(replicas, drive, unit)


class SpareRoom:
    """The room that replicas take, which they give up when it is needed. For any thread."""

    def __init__(
        self, opener: Opener, check: Callable[[], None], sparing: OpenModel | None = None
    ) -> None:
        """`check` raises to stop the work. The replicas of `sparing` are left alone."""
        self._opener, self._check, self._sparing = opener, check, sparing
        self._lock = threading.Lock()
        self._exhausted: set[Drive] = set()

    @functools.cached_property
    def _models(self) -> list[OpenModel]:
        found = (
            self._opener.installed(skips_damaged=True) if len(self._opener.drives.all) > 1 else []
        )
        return [each for each in found if not self._sparing or each.id != self._sparing.id]

    @property
    def size(self) -> int:
        return sum(map(self.size_on, self._opener.drives.all))

    def left_of(self, lacking: int) -> int:
        """The bytes that would still be lacking if every replica gave way."""
        return lacking and max(0, lacking - self.size)

    def size_on(self, drive: Drive) -> int:
        """A unit's last copy must stay, so each of its drives is credited with a part."""
        size = 0.0
        for replicas in filter(None, (model.source.replicas for model in self._models)):
            part = (1 - 1 / np.maximum(1, _copies(replicas))) * replicas.held(drive)
            size += float(drive.space.taken(replicas.sizes) @ part)
        return int(size) * _is_firm(drive)

    def free_on(self, drive: Drive, size: int) -> bool:
        """Says whether the drive now has so much room."""
        with self._lock:
            if not drive.takes(size) and _is_firm(drive) and drive not in self._exhausted:
                before = drive.space.free
                # Somewhat more, or each unit that is written would start a search.
                freed = self._give_way(drive, size - drive.space.room + drive.space.floor // 32)
                # Where a snapshot keeps what is deleted, going on would only cost the replicas.
                if not freed or drive.space.free <= before:
                    self._exhausted.add(drive)
        return drive.takes(size)

    def free_until(self, lacking: Callable[[], int]) -> int:
        """From any drives, until no bytes are `lacking`. Gives those that still are."""
        drives = sorted(self._opener.drives.all, key=lambda drive: -drive.speed)
        while (size := lacking()) and (left := [d for d in drives if d not in self._exhausted]):
            share = min(size, self.size_on(left[0]) or size)
            if not self.free_on(left[0], max(0, left[0].space.room) + share):
                self._exhausted.add(left[0])
            drives.append(drives.pop(drives.index(left[0])))
        return size

    def _give_way(self, drive: Drive, size: int) -> int:
        """The coldest experts go first, and the spine last."""
        freed, goal = 0, drive.space.free + size
        for is_spine, model in itertools.product((False, True), self._models):
            replicas, slot = model.source.replicas, memoryview(mmap.mmap(-1, model.slot_size))
            assert replicas
            for unit in _coldest(model, drive, is_spine):
                # By the files' sizes too, in case deleting them frees nothing.
                if drive.space.free >= goal or freed >= size:
                    break
                self._check()
                keepers = [each for each in replicas.holders(unit) if _is_firm(each)]
                with contextlib.suppress(OSError, StoreError):
                    drop_surplus(replicas, unit, [drive], set(keepers) - {drive}, slot, [])
                freed += 0 if replicas.held(drive)[unit] else replicas.file_size(unit)
        if freed:
            log.info("Replicas on %s gave way for %s of room.", drive.name, format_size(freed))
        return freed


def _is_firm(drive: Drive) -> bool:
    """Whether a copy there may be the last, and may be deleted."""
    return drive.is_ours and drive.state in ("ok", "full")


def _copies(replicas: Replicas) -> Indices:
    counts = np.zeros(len(replicas.catalog), np.int64)
    for drive in filter(_is_firm, replicas.drives.all):
        counts += replicas.held(drive)
    return counts


def _coldest(model: OpenModel, drive: Drive, is_spine: bool) -> list[int]:
    """Of the drive's units that another has too."""
    replicas, heat = model.source.replicas, model.heat.values.ravel()
    assert replicas
    first = replicas.catalog.first_expert
    order = spread(first) if is_spine else first + spread(len(heat))
    if not is_spine:
        order = order[np.argsort(heat[order - first], kind="stable")]
    return list(order[((_copies(replicas) > 1) & replicas.held(drive))[order]].tolist())


def _refuse_same_file(replicas: Replicas, unit: int, drive: Drive, keeper: Drive) -> None:
    one, other = (replicas.unit_files.path(each.root, unit).parent for each in (drive, keeper))
    if drive.run(lambda: one.samefile(other)):
        raise StoreError(
            f"{drive.name} and {keeper.name} are the same folder under two paths: run "
            "`deltafin drives remove --forget` for one of them."
        )


def _delete(replicas: Replicas, drive: Drive, unit: int) -> None:
    try:
        replicas.delete(drive, unit)
    except OSError:
        if not (drive.is_up and (drive.entry.is_draining or drive.state == "read-only")):
            raise
        # A drive that turned read-only, as failing ones do, can still be left behind.
        replicas.held(drive)[unit] = False


def lacking(drives: Sequence[Drive], sizes: Indices) -> int:
    """The bytes to free for units of these sizes."""
    # Drives may be folders of one volume.
    spaces = {drive.space.device: drive.space for drive in drives if drive.takes(0, True)}
    roomiest = max(spaces.values(), key=lambda space: space.room, default=Space())
    room = sum(max(0, space.room) for space in spaces.values()) or roomiest.room
    return max(0, int(roomiest.taken(sizes).sum()) - room) if len(sizes) else 0


def make_room(job: JobContext, sizes: Indices) -> int:
    """Has replicas give way to units of these sizes, and gives the bytes that are still lacking."""
    missing = functools.partial(lacking, job.opener.drives.all, sizes)
    spare, size = SpareRoom(job.opener, job.check), missing()
    # In vain, it would only cost them.
    return size and (spare.left_of(size) or spare.free_until(missing))


def no_room(spine: str | None, size: int) -> StoreError:
    return StoreError(
        f"There is no room for the {spine} spine: free {format_need(size)}, or run "
        "`deltafin drives add`."
    )
