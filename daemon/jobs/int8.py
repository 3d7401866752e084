"""Builds the int8 spine from the original, and checks it against the original."""

import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np

from deltafin.daemon.jobs.context import MOST_NAMED, JobContext
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Done
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.volumes import Space
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.sources.int8 import Int8Source, is_begun, is_built

MOST_WORKERS = 4
"""Each holds up to three units outside the cache."""

OnUnit = Callable[[int, memoryview, Starts, memoryview], None]
"""Given a unit, its fresh bytes and their starts, and a scratch slot."""


def source_of(job: JobContext, model: OpenModel) -> Int8Source:
    source = job.opener.with_int8(model).source
    assert isinstance(source, Int8Source)
    source.scan_imports()
    return source


def sizes_to_store(source: Int8Source | None) -> Indices:
    """Of the units that a build would write, if upstream's files prove right."""
    if source is None:
        return np.zeros(0, np.int64)
    return source.catalog.sizes[[u for u in source.origins.matrices if not source.is_offered(u)]]


def lacking(drives: Sequence[Drive], sizes: Indices) -> int:
    """The bytes to free for units of these sizes."""
    # Drives may be folders of one volume.
    spaces = {drive.space.device: drive.space for drive in drives if drive.takes(0, True)}
    roomiest = max(spaces.values(), key=lambda space: space.room, default=Space())
    room = sum(max(0, space.room) for space in spaces.values()) or roomiest.room
    return max(0, int(roomiest.taken(sizes).sum()) - room) if len(sizes) else 0


def no_room(size: int) -> StoreError:
    return StoreError(
        f"There is no room for the int8 spine: free {format_need(size)}, or run "
        "`deltafin drives add`."
    )


def delete(job: JobContext, model: OpenModel) -> list[str]:
    if not is_begun(model.folder):
        return []
    job.opener.drives.require_all()
    source_of(job, model).delete()
    return ["The int8 spine is deleted, and the original is used from now on."]


def build(job: JobContext, source: Int8Source) -> list[str]:
    """Each unit is kept as it is made, so a rerun makes only the rest."""
    job.opener.drives.prepare()
    units = [unit for unit in source.origins.matrices if not source.has(unit)]
    offered, sizes = set(filter(source.is_offered, units)), source.catalog.sizes

    def keep(unit: int, data: memoryview, starts: Starts, scratch: memoryview) -> None:
        checksum = payload.checksum(data, starts, source.catalog.extents_of(unit))
        if source.adopt(unit, checksum, scratch):
            return
        # The plan left no room for what upstream turns out to have wrong.
        if unit in offered and (size := lacking(job.opener.drives.all, sizes[[unit]])):
            raise StoreError(
                f"Upstream's int8 unit {source.catalog.key(unit)} differs from the rounded "
                f"original, and there is no room for a right one: free {format_need(size)} or more."
            )
        _write(source, unit, data, starts)

    _round_each(job, source, units, "Building the int8 spine", keep)
    try:
        source.mark_built()
    except OSError as error:
        raise _unwritable(error) from error
    every = list(source.origins.matrices)
    in_place = int(sizes[[unit for unit in every if not source.replicas.has(unit)]].sum())
    lines = [f"The int8 spine is built: {format_size(int(sizes[every].sum()))}."]
    if in_place:
        lines.append(f"Of that, {format_size(in_place)} is upstream's, read in place.")
    if wrong := sum(map(source.replicas.has, offered)):
        lines.append(
            f"Upstream's files differ from the rounded original in {wrong:,} of its units."
        )
    return [
        *lines,
        "It is lossy, and used from now on: --spine original selects the exact weights.",
    ]


def verify(job: JobContext, model: OpenModel, repair: bool) -> Done:
    """A unit's own checksum would not show that it was made from a shard since found wrong."""
    if not is_begun(model.folder):
        return Done()
    source = source_of(job, model)
    if away := source.replicas.drives.away:
        return Done([], [str(drive.problem) for drive in away])
    is_local, made_from = source.original.is_local, source.origins.made_from
    expected = [u for u in source.origins.matrices if source.has(u) or is_built(model.folder)]
    units = [unit for unit in expected if all(map(is_local, made_from(unit)))]
    bad: dict[int, str] = {}

    def compare(unit: int, data: memoryview, starts: Starts, scratch: memoryview) -> None:
        checksum = payload.checksum(data, starts, source.catalog.extents_of(unit))
        name = f"The int8 unit {source.catalog.key(unit)}"
        if not source.has(unit):
            bad[unit] = f"{name} is missing."
        elif notes := source.check(unit, scratch):
            bad[unit] = " ".join(notes)
        elif source.checksums.recorded(unit) != checksum:
            bad[unit] = f"{name} differs from the rounded original."
        if repair and unit in bad:
            try:
                _write(source, unit, data, starts)
            finally:
                job.drop_cached(model)

    _round_each(job, source, units, "Checking the int8 spine", compare)
    lines = [f"Compared {len(units):,} int8 units with the original, {len(bad):,} damaged."]
    if skipped := len(expected) - len(units):
        lines.append(f"{skipped:,} more were not compared, since their original is not local.")
    problems = [bad[unit] for unit in sorted(bad)[:MOST_NAMED]]
    if repair and bad:
        return Done([*lines, *problems, "They were made again."])
    return Done(lines, problems)


def _round_each(
    job: JobContext, source: Int8Source, units: list[int], label: str, then: OnUnit
) -> None:
    """A layer to a worker: neighbours share original units, and layers share none."""
    catalog, size = source.catalog, payload.slot_size(source.catalog)
    count = job.counter(label, int(catalog.sizes[units].sum()))

    def work(layer: list[int]) -> None:
        quantizer, both = source.quantizer(job.hub, []), job.buffer(2 * size)
        for unit in layer:
            then(unit, both[:size], quantizer.fill(unit, both[:size]), both[size:])
            count(int(catalog.sizes[unit]))

    layers = [list(group) for _, group in itertools.groupby(units, catalog.layers.__getitem__)]
    job.each(layers, work, min(MOST_WORKERS, os.cpu_count() or 1))


def _write(source: Int8Source, unit: int, data: memoryview, starts: Starts) -> None:
    try:
        source.store(unit, data, starts)
    except OSError as error:
        raise _unwritable(error) from error


def _unwritable(error: OSError) -> StoreError:
    return StoreError(
        f"Cannot write the int8 spine to {error.filename or 'the drive'} ({error.strerror}): "
        "free some space and run the command again. What was built is kept."
    )
