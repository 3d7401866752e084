"""`setup --pack`: packs stored units in place, and builds a packed spine beside a folder's."""

import os

import numpy as np

from deltafin.daemon.jobs import surplus
from deltafin.daemon.jobs.context import MOST_WORKERS, JobContext
from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.errors import StoreError, attempt
from deltafin.tiers.installed import packing_mark
from deltafin.tiers.sizes import format_size


def describe(model: OpenModel, stored: Mask, in_place: Mask) -> list[str]:
    """What packing those units costs and gains."""
    plain, packed, lines = model.catalog.sizes, model.source.packing.sizes, []
    if stored.any():
        before, after = format_size(int(plain @ stored)), format_size(int(packed @ stored))
        lines.append(f"On the drives, {before} of weights become {after}.")
    if in_place.any():
        before, after = format_size(int(plain @ in_place)), format_size(int(packed @ in_place))
        lines.append(
            f"A packed spine takes {after} on the drives, beside the {before} that stay in their "
            "folder. Whatever of it is not in memory is then read in three quarters of the time."
        )
    return lines or ["There is nothing to pack."]


def pack(job: JobContext, model: OpenModel, dry_run: bool) -> list[str]:
    """Each unit is replaced by one rename, so this can be killed and run again."""
    if not can_pack():
        raise StoreError(
            "The packer is missing: install a C compiler and Python's headers, then install "
            "Deltafin again."
        )
    drives, packed = job.opener.drives, model.source.packing.sizes
    drives.require_all()
    if problems := model.source.problems:
        raise StoreError(problems[0])
    stored, in_place = model.to_pack()
    if dry_run or not (stored.any() or in_place.any()):
        return describe(model, stored, in_place)
    drives.prepare()
    if lacking := surplus.make_room(job, packed[in_place]):
        raise surplus.no_room("packed", lacking)
    if model.repo and in_place.any():
        model.repo.install.change(has_imported_spine=True)
    remedy = "mend that, and run the command again. Nothing is lost."
    with attempt("write", remedy, "to a drive"):
        packing_mark.note_begun(model.folder)
        done, notes = _pack_each(job, model, stored | in_place)
    if done.any():
        job.drop_cached(model)  # Or a client that is running would have each read unpacked.
    if notes:
        raise StoreError(f"{notes[0]} The other units are packed: run `deltafin verify --repair`.")
    lines = describe(model, stored & done, in_place & done) if done.any() else []
    if left := int(((stored | in_place) & ~done).sum()):
        lines.append(f"{left:,} units would not shrink, and stay as they are.")
    return lines


def _pack_each(job: JobContext, model: OpenModel, units: Mask) -> tuple[Mask, list[str]]:
    """Gives those that are now packed, and why any could not be read."""
    source, sizes, faults = model.source, model.catalog.sizes, list[str]()
    count, done = job.counter("Packing", int(sizes @ units)), np.zeros_like(units)

    def work(unit: int) -> None:
        assert source.replicas
        slot, notes = job.buffer(model.slot_size), list[str]()
        # Never `load` for a repo, which would download.
        if model.repo:
            starts = model.repo.read_local(unit, slot, notes)
        else:
            starts = source.load(unit, slot, job.hub).starts
        if starts:
            done[unit] = source.replicas.pack(unit, slot, starts)
        else:
            faults.extend(notes)
        count(int(sizes[unit]))

    job.each(np.flatnonzero(units).tolist(), work, min(MOST_WORKERS, 2 * (os.cpu_count() or 1)))
    return done, faults
