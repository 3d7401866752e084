"""Reads all that is local of a model, and reports or repairs what is damaged."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.jobs import forms, hashes, packing, tower
from deltafin.daemon.jobs.context import MOST_NAMED, JobContext
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Done, Verify
from deltafin.tiers.catalog.owners import installed_for
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import DeltafinError, ModelError
from deltafin.tiers.installed import packing_mark
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources.forms import begun_forms
from deltafin.tiers.sources.repo import RepoSource


def verify(job: JobContext, request: Verify) -> Done:
    model = job.opener.open(request.open, job.on_header, "known")
    if request.is_unasked:
        job.is_yielding = True
        return _verify_unverified(job, model)
    done = _verify_original(job, model, request)
    # Another form could only be compared with damaged weights.
    derived = Done() if done.problems else forms.verify(job, model, request.repair)
    parts = done, derived, _verify_tower(job, model, request)
    lines = [line for part in parts for line in part.lines]
    return Done(lines, [problem for part in parts for problem in part.problems])


def _verify_tower(job: JobContext, model: OpenModel, request: Verify) -> Done:
    if not job.opener.has_begun_tower(model.manifest):
        return Done()
    try:
        found = job.opener.open(replace(request.open, is_tower=True), job.on_header, "known")
    except ModelError as error:
        # A folder's owner may have deleted it.
        return Done(problems=[str(error)]) if model.repo else Done([str(error)])
    if found.repo:
        tower.follow_imports(job, found, found.repo)
    done = _verify_original(job, found, request)
    lines = done.lines if found.repo else done.lines[:1]  # The rest is said of any folder.
    named = "Vision tower: {}".format
    return Done(list(map(named, lines)), list(map(named, done.problems)))


def _verify_unverified(job: JobContext, model: OpenModel) -> Done:
    """It fetches no weights, so a shard that is wrong stays so until the user repairs it."""
    source = model.repo
    if not source or source.problems:
        return Done()
    checker, unverified = hashes.ShardChecker(job, model, source), source.unverified()
    checker.compare_files()
    whole = hashes.whole_shards(model.catalog, source.local()) if unverified.any() else []
    known = {*source.install.record.checked, *source.install.record.wrong}
    shards = [s for s in whole if s.name not in known and unverified[s.units].any()]
    count = job.counter(hashes.LABEL, sum(shard.stored for shard in shards))
    for shard in shards:
        checker.compare(shard, count)
    return Done()


def _verify_original(job: JobContext, model: OpenModel, request: Verify) -> Done:
    source, repo = model.source, model.repo
    local = np.flatnonzero(source.local()).tolist()
    damaged, total = _damaged(job, model, local), format_size(int(model.catalog.sizes[local].sum()))
    if repo and not source.problems:
        lost = _lost(model, repo)
        damaged |= {unit: [f"Unit {model.catalog.key(unit)} is missing."] for unit in lost}
    lines = [f"Checked {len(local):,} units ({total}), {len(damaged):,} damaged."]
    if not repo and request.repair:
        if mended := _drop_bad_copies(job, model, damaged):
            lines.append(f"{mended:,} units of the packed spine were damaged, and are made again.")
            damaged = _damaged(job, model, list(damaged))
        if mended or (not damaged and packing_mark.is_begun(model.folder)):
            packing.pack(job, model, dry_run=False)  # Also those that a read has set aside.
    problems = list(dict.fromkeys(note for unit in sorted(damaged) for note in damaged[unit]))
    problems = problems[:MOST_NAMED]
    if not repo:
        lines.append(
            "A folder is compared with its own first reading, and is never repaired. "
            "`deltafin import --model REPO` joins it to the hub's hashes."
        )
        return Done(lines, problems)
    # What lies on a drive that is away was not checked, and must not be fetched again.
    if source.problems or (damaged and not request.repair):
        return Done(lines, list(dict.fromkeys([*source.problems, *problems])))
    checker = hashes.ShardChecker(job, model, repo)
    if damaged:
        lines += [*problems, _heal(checker, list(damaged))]
    return _compare(checker, request, lines)


def _damaged(job: JobContext, model: OpenModel, units: list[int]) -> dict[int, list[str]]:
    sizes, damaged = model.catalog.sizes, {}
    count = job.counter("Checking", int(sizes[units].sum()))

    def check(unit: int) -> None:
        if notes := model.source.check(unit, job.buffer(model.slot_size)):
            damaged[unit] = notes
        count(int(sizes[unit]))

    job.each(units, check, model.source.readers)
    return damaged


def _drop_bad_copies(job: JobContext, model: OpenModel, units: Iterable[int]) -> int:
    replicas, slot = model.source.replicas, job.buffer(model.slot_size)
    assert replicas
    copies = [(drive, unit) for unit in units for drive in replicas.holders(unit)]
    return sum(not replicas.is_good(drive, unit, slot, [], True) for drive, unit in copies)


def _lost(model: OpenModel, source: RepoSource) -> list[int]:
    """Those that were here once. A streaming install may have evicted its experts."""
    catalog, record = source.catalog, source.install.record
    has_form = bool(begun_forms(model.folder))
    absent = installed_for(record.host_share, catalog, has_form) & ~source.local()
    if record.mode == "stream":
        absent[catalog.of_kind(Kind.EXPERT)] = False
    recorded = source.replicas.checksums.recorded
    return [unit for unit in np.flatnonzero(absent).tolist() if recorded(unit) is not None]


def _heal(checker: hashes.ShardChecker, units: list[int]) -> str:
    job, model, source = checker.job, checker.model, checker.source
    slot, replicas, lost = job.buffer(model.slot_size), source.replicas, []
    for unit in units:
        job.check()
        holders = replicas.holders(unit)
        bad = [drive for drive in holders if not replicas.is_good(drive, unit, slot, [], True)]
        if starts := source.read_local(unit, slot, []):
            if bad:
                replicas.write(unit, slot, starts, bad)
        else:
            lost.append(unit)
    checker.refetch(lost, "Downloading what was damaged", is_damaged=True)
    job.drop_cached(model)
    return (
        f"{len(units) - len(lost):,} came from another copy, and {len(lost):,} were fetched again."
    )


def _compare(checker: hashes.ShardChecker, request: Verify, lines: list[str]) -> Done:
    """A unit's own checksum proves only that it is as it was fetched, or first read."""
    job, source = checker.job, checker.source
    catalog, local, judged = source.catalog, source.local(), set[str]()
    shards, wrong, agreeing = hashes.whole_shards(catalog, local), [], 0
    count = job.counter(hashes.LABEL, sum(shard.stored for shard in shards))
    lines += checker.compare_files(may_wait=True)
    try:
        for shard in shards:
            if (agrees := checker.compare(shard, count)) is not None:
                judged.add(shard.name)
            agreeing += bool(agrees)
            wrong += [shard] * (agrees is False)
    except DeltafinError as error:
        job.check()
        if source.problems:
            raise
        note = f"The hub's hashes were not all compared: {error}"
        if any(shard.name not in source.install.record.checked for shard in shards):
            return Done(lines, [note])
        lines.append(f"{note} All had them at an earlier check.")
    if request.repair:
        lines += [checker.repair(shard) for shard in wrong]
        lines += checker.repair_rest()
        agreeing += len(wrong)
    lines.append(f"{agreeing} of {len(catalog.files)} shards are whole with the hub's SHA-256.")
    # A unit may lie in several shards, and one's hash says nothing of the rest.
    unproven = local & catalog.in_files([file not in judged for file in catalog.files])
    if request.refetch:
        units = np.flatnonzero(unproven).tolist()
        replaced = checker.refetch(units, "Comparing with the hub")
        checked = source.install.record.checked
        source.install.change(compared=tuple(f for f in catalog.files if f not in checked))
        found = f"{hashes.name_units(catalog, replaced)} replaced" if replaced else "none differed"
        lines.append(f"{len(units):,} other units were compared byte for byte: {found}.")
    elif imported := int(catalog.sizes @ (unproven & source.unverified())):
        lines.append(
            f"{format_size(imported)} of imported weights are unverified, since a hash needs a "
            "whole shard: `--refetch` downloads them to compare."
        )
    elif unproven.any() and not source.install.record.host_share.is_whole:
        lines.append(
            f"{format_size(int(catalog.sizes @ unproven))} of the share are as they were fetched, "
            "but a hash needs a whole shard: `--refetch` downloads them to compare."
        )
    differing = source.install.record.wrong
    return Done(lines, [f"{name} differs from the hub's SHA-256." for name in differing])
