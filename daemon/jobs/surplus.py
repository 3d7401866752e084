"""Deletes copies of units that another drive has too, and makes replicas give way for room."""

import contextlib
import logging
import mmap
from collections.abc import Callable, Collection, Sequence

import numpy as np

from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.errors import DeltafinError, StoreError
from deltafin.tiers.sizes import format_size

log = logging.getLogger(__name__)


def drop_surplus(
    replicas: Replicas, unit: int, keepers: Collection[Drive], slot: memoryview, notes: list[str]
) -> None:
    """Deletes the unit from all other drives, if one of the `keepers` has it intact."""
    with replicas.dropping(unit):
        holders = replicas.holders(unit)
        surplus = [drive for drive in holders if drive not in keepers]
        # Read back first: a copy that was only written may be the bad one.
        good = (d for d in holders if d in keepers and replicas.is_good(d, unit, slot, notes, True))
        if surplus and (keeper := next(good, None)):
            replicas.settle(keeper, unit)
            for drive in surplus:
                _refuse_same_file(replicas, unit, drive, keeper)
                _delete(replicas, drive, unit)


def replicated(opener: Opener) -> list[OpenModel]:
    """The models that may have replicas. One that cannot be opened keeps its own."""
    with contextlib.suppress(DeltafinError):
        return opener.installed() if len(opener.drives.all) > 1 else []
    return []


def replica_bytes(models: Sequence[OpenModel]) -> int:
    """What `give_way` could free."""
    stored = [model.source.replicas for model in models if model.source.replicas]
    return sum(int(_taken(each) @ np.maximum(0, _copies(each) - 1)) for each in stored)


def give_way(
    models: Sequence[OpenModel],
    size: int,
    drives: Collection[Drive],
    check: Callable[[], None] = lambda: None,
) -> int:
    """Deletes so many bytes of replicas from the drives, and says how many it did.

    The coldest experts go first, and the spine last.
    """
    freed = 0
    for model, unit in ((m, u) for spine in (False, True) for m in models for u in _cold(m, spine)):
        replicas = model.source.replicas
        assert replicas
        while (
            freed < size and len(holders := [d for d in replicas.holders(unit) if _is_firm(d)]) > 1
        ):
            check()
            if not (givers := [drive for drive in holders if drive in drives]):
                break
            # So that what is left still lies on the drives in proportion to their speeds.
            giver = max(givers, key=lambda d: np.count_nonzero(replicas.held(d)) / d.speed)
            slot = memoryview(mmap.mmap(-1, model.slot_size))
            with contextlib.suppress(OSError, StoreError):
                drop_surplus(replicas, unit, set(replicas.holders(unit)) - {giver}, slot, [])
            if replicas.held(giver)[unit]:
                break
            freed += int(giver.space.taken(np.array([replicas.file_size(unit)]))[0])
        if freed >= size:
            break
    if freed:
        log.info("Replicas gave way for %s of room.", format_size(freed))
    return freed


def _is_firm(drive: Drive) -> bool:
    """Whether a copy there may be the last, and may be deleted."""
    return drive.is_ours and drive.state in ("ok", "full")


def _taken(replicas: Replicas) -> Indices:
    """By each unit, on the drive where that is least."""
    spaces = [drive.space for drive in replicas.drives.all]
    return min(spaces, key=lambda space: space.block).taken(replicas.sizes)


def _copies(replicas: Replicas) -> Indices:
    held = [replicas.held(drive) for drive in replicas.drives.all if _is_firm(drive)]
    return sum(held, np.zeros(len(replicas.catalog), np.int64))


def _cold(model: OpenModel, is_spine: bool) -> list[int]:
    """Of its units that have replicas."""
    if not (replicas := model.source.replicas):
        return []
    heat = model.heat.values.ravel()
    first = len(replicas.catalog) - len(heat)
    order = spread(first) if is_spine else first + spread(len(heat))
    if not is_spine:
        order = order[np.argsort(heat[order - first], kind="stable")]
    return list(order[_copies(replicas)[order] > 1].tolist())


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
