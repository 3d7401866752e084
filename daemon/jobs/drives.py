"""Adds and removes drives, and spreads every model over them."""

import contextlib
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from deltafin.daemon.jobs.balance import Placement, in_experts, spare_experts
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.surplus import SpareRoom
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import ChangeDrives, Done
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.drives.drive import COPIES, FOLDER, LIST, MARKER, Drive
from deltafin.tiers.drives.volumes import glance
from deltafin.tiers.errors import InputError, SlotHeld, StoreError
from deltafin.tiers.installed import default_model
from deltafin.tiers.installed.manifest import ID, model_id, tower_id
from deltafin.tiers.recovery.inspection import unit_folders
from deltafin.tiers.recovery.strays import first_unit
from deltafin.tiers.sizes import format_need, format_size


def change_drives(job: JobContext, request: ChangeDrives) -> Done:
    drives, path = job.opener.drives, Path(request.path)
    if request.action in ("add", "rebalance"):
        lines = add(job, path) if request.action == "add" else []
        drives.require_all()
        notes = [note for m in job.opener.installed() for note in _placement(job, m).apply(job)]
        drives.require_all()  # One that failed meanwhile was passed over.
        return Done([*lines, *notes])
    drives.look()
    drive = drives.find(path)
    if drive is None:
        raise InputError(f"{path} is not one of the drives: `deltafin drives list` shows them.")
    if all(other.entry.is_draining for other in drives.all if other is not drive):
        raise StoreError(f"{drive.name} is the only drive: add another first.")
    if request.action == "remove":
        return _drain(job, drive)
    if drive.is_home:
        raise InputError("The home's own drive can be emptied, but not forgotten.")
    drives.drop(drive)
    return Done([f"{drive.name} is forgotten. Its files stay, and count again if it is added."])


def add(job: JobContext, path: Path) -> list[str]:
    drives = job.opener.drives
    drives.look()
    job.opener.keeper.check_all()  # So that no drive's copy is needed any more.
    drive = drives.add(path, job.opener.keeper.overwrite_copies)
    job.opener.keeper.check_all()
    speed, free = format_size(drive.speed), format_size(drive.space.free)
    lines = [f"{drive.name} reads {speed}/s, with {free} free."]
    others = (d for d in drives.all if d is not drive and d.is_up and not d.entry.is_draining)
    if twin := next((d for d in others if d.space.device == drive.space.device), None):
        lines.append(f"It is on the same volume as {twin.name}, so it adds neither room nor speed.")
    return lines


def used_before(job: JobContext, paths: list[str]) -> list[Path]:
    """Those that are not among the drives, and already have a model."""
    found = []
    for path in (path for path in map(Path, paths) if not job.opener.drives.find(path)):
        with contextlib.suppress(OSError, SlotHeld):
            found += [path] * glance(path).call(partial(_is_used, path))
    return found


def _is_used(path: Path) -> bool:
    return any(any(root.glob(ID)) for root in (path, path / FOLDER))


def _placement(job: JobContext, model: OpenModel, awaited: int = 0) -> Placement:
    """Its replicas leave room for so many `awaited` bytes of other models."""
    assert model.source.replicas
    spare, others = (
        in_experts(model.source.replicas, awaited),
        SpareRoom(job.opener, job.check, model),
    )
    if repo := model.repo:
        record = repo.install.record
        wanted = owned_by(record.host_share, model.catalog)
        spare += spare_experts(repo, record.cap, np.zeros_like(wanted), wanted)
    return Placement(model, model.source.replicas, job.opener.drives.all, others, spare=spare)


def _drain(job: JobContext, drive: Drive) -> Done:
    drives = job.opener.drives
    drives.require_all()
    models, notes = job.opener.installed(), []
    was_draining, drive.entry.is_draining = drive.entry.is_draining, True
    if lacking := sum(_placement(job, model).lacking for model in models):
        drive.entry.is_draining = was_draining
        raise StoreError(
            f"The other drives have no room for what {drive.name} holds: "
            f"free {format_need(lacking)}, add a drive, or remove a model."
        )
    drives.save()
    for place, model in enumerate(models):
        later = filter(None, (each.source.replicas for each in models[place + 1 :]))
        awaited = sum(int(replicas.sizes_on(drive).sum()) for replicas in later)
        notes += _placement(job, model, awaited).apply(job)
    drives.require_all()
    for model in models:
        assert model.source.replicas
        if left := int(model.source.replicas.held(drive).sum()):
            raise StoreError(
                f"{left:,} units of {model.manifest.name} could not be moved off {drive.name}"
                f"{f' ({notes[0]})' if notes else ''}: make room on the other drives, or run "
                "`deltafin verify --repair`, and try again."
            )
    _refuse_strays(job, drive, {model.id for model in models})
    # Off the list first: without its marker, a drive that is still listed would be absent.
    drives.drop(drive)
    _tidy(drive)
    with contextlib.suppress(OSError, SlotHeld):
        if not drive.is_of_other_home and drive.run(partial(first_unit, drive.root)):
            notes.append(f"All is moved, but not all could be deleted from {drive.root}.")
    return Done([*notes, f"{drive.name} is no longer used."])


def _refuse_strays(job: JobContext, drive: Drive, moved: set[str]) -> None:
    for folder in () if drive.is_of_other_home else unit_folders(drive):
        if folder.name not in moved and drive.run(partial(first_unit, folder)):
            stray = next(
                (each for each in job.opener.keeper.strays() if folder in each.folders), None
            )
            why = stray.problem if stray else f"No model has a use for {folder}: move it away."
            if folder.name == tower_id(model_id(folder.name)) and not stray:
                why = f"The record of {folder} is lost: `deltafin verify` makes it again."
            forget = f"`deltafin drives remove --forget {shlex.quote(drive.name)}`"
            leave = "" if drive.is_home else f" {forget} leaves them there."
            raise StoreError(f"{drive.name} still has units that cannot be moved. {why}{leave}")


def _tidy(drive: Drive) -> None:
    """Only copies, and what is empty or was set aside: another home may have units there."""

    def tidy() -> None:
        if not (drive.is_home or drive.is_of_other_home):
            for folder in list(drive.root.glob(f"{ID}*/{COPIES}")):
                shutil.rmtree(folder)
            for name in (default_model.FILE, LIST):
                (drive.root / name).unlink(missing_ok=True)
        for pattern in ("*.bad", ".DS_Store", "._*"):
            for path in drive.root.rglob(pattern):
                path.unlink(missing_ok=True)
        for folder in (*drive.root.glob("*/*/"), *drive.root.glob("*/")):
            with contextlib.suppress(OSError):
                folder.rmdir()
        if not drive.is_home and [path.name for path in drive.root.iterdir()] == [MARKER]:
            (drive.root / MARKER).unlink()
            drive.root.rmdir()

    with contextlib.suppress(OSError):
        drive.change(tidy)
