"""Builds a model's other forms from the original, and checks them against the original."""

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from deltafin.daemon.jobs.context import MOST_NAMED, MOST_WORKERS, JobContext
from deltafin.daemon.jobs.surplus import make_room
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Done
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.errors import StoreError, attempt
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.sources.derived import DerivedSource
from deltafin.tiers.sources.forms import Form, begun_forms

OnUnit = Callable[[int, memoryview, Starts, memoryview], None]
"""Given a unit, its fresh bytes and their starts, and a scratch slot."""


def source_of(job: JobContext, model: OpenModel, form: Form) -> DerivedSource:
    source = job.opener.derived(model, form)
    source.scan_imports()
    return source


def sizes_to_store(source: DerivedSource | None) -> Indices:
    """Of the units that a build would write, if upstream's files prove right."""
    if source is None:
        return np.zeros(0, np.int64)
    return source.catalog.sizes[[u for u in source.converted if not source.is_offered(u)]]


def delete(job: JobContext, model: OpenModel) -> list[str]:
    forms = begun_forms(model.folder)
    for form in forms:
        job.opener.drives.require_all()
        source = job.opener.derived(model, form)
        job.opener.keeper.unmark(model.manifest.id, form)
        source.delete()
    return [f"The {f.name} spine is deleted, and the original is used from now on." for f in forms]


def build(job: JobContext, model: OpenModel, source: DerivedSource) -> list[str]:
    """Each unit is kept as it is made, so a rerun makes only the rest."""
    job.opener.drives.prepare()
    make_room(job, sizes_to_store(source))
    units = [unit for unit in source.converted if not source.has(unit)]
    offered, sizes = set(filter(source.is_offered, units)), source.catalog.sizes
    form, original = source.form, _original(source.form)

    def keep(unit: int, data: memoryview, starts: Starts, scratch: memoryview) -> None:
        checksum = payload.checksum(data, starts, source.catalog.extents_of(unit))
        if source.adopt(unit, checksum, scratch):
            return
        # The plan left no room for what upstream turns out to have wrong.
        if unit in offered and (size := make_room(job, sizes[[unit]])):
            raise StoreError(
                f"Upstream's {form.name} unit {source.catalog.key(unit)} differs from {original}, "
                f"and there is no room for a right one: free {format_need(size)} or more."
            )
        with _writing(form):
            source.store(unit, data, starts)

    _make_each(job, source, units, f"Building the {form.name} spine", keep)
    with _writing(form):
        form.mark_built(model.folder)
    every = list(source.converted)
    in_place = int(sizes[[unit for unit in every if not source.replicas.has(unit)]].sum())
    lines = [f"The {form.name} spine is built: {format_size(int(sizes[every].sum()))}."]
    if in_place:
        lines.append(f"Of that, {format_size(in_place)} is upstream's, read in place.")
    if wrong := sum(map(source.replicas.has, offered)):
        lines.append(f"Upstream's files differ from {original} in {wrong:,} of its units.")
    if form.is_lossy:
        lines.append(
            "It is lossy, and used from now on: --spine original selects the exact weights."
        )
    return lines


def verify(job: JobContext, model: OpenModel, repair: bool) -> Done:
    """A unit's own checksum would not show that it was made from a shard since found wrong."""
    done = Done()
    for form in begun_forms(model.folder):
        found = _verify(job, model, source_of(job, model, form), repair)
        done = Done(done.lines + found.lines, done.problems + found.problems)
    return done


def _verify(job: JobContext, model: OpenModel, source: DerivedSource, repair: bool) -> Done:
    if away := source.replicas.drives.away:
        return Done([], [str(drive.problem) for drive in away])
    is_local, made_from = source.original.is_local, source.origins.made_from
    form, is_built = source.form, source.form.is_built(model.folder)
    expected = [unit for unit in source.converted if is_built or source.has(unit)]
    units = [unit for unit in expected if all(map(is_local, made_from(unit)))]
    bad: dict[int, str] = {}

    def compare(unit: int, data: memoryview, starts: Starts, scratch: memoryview) -> None:
        checksum = payload.checksum(data, starts, source.catalog.extents_of(unit))
        name = f"The {form.name} unit {source.catalog.key(unit)}"
        if not source.has(unit):
            bad[unit] = f"{name} is missing."
        elif notes := source.check(unit, scratch):
            bad[unit] = " ".join(notes)
        elif source.checksums.recorded(unit) != checksum:
            bad[unit] = f"{name} differs from {_original(form)}."
        if repair and unit in bad:
            try:
                with _writing(form):
                    source.store(unit, data, starts)
            finally:
                job.drop_cached(model)

    _make_each(job, source, units, f"Checking the {form.name} spine", compare)
    lines = [f"Compared {len(units):,} {form.name} units with the original, {len(bad):,} damaged."]
    if skipped := len(expected) - len(units):
        lines.append(f"{skipped:,} more were not compared, since their original is not local.")
    problems = [bad[unit] for unit in sorted(bad)[:MOST_NAMED]]
    if repair and bad:
        return Done([*lines, *problems, "They were made again."])
    return Done(lines, problems)


def _make_each(
    job: JobContext, source: DerivedSource, units: list[int], label: str, then: OnUnit
) -> None:
    """A layer to a worker: neighbours share original units, and layers share none."""
    catalog, size = source.catalog, payload.slot_size(source.catalog)
    count = job.counter(label, int(catalog.sizes[units].sum()))

    def work(layer: list[int]) -> None:
        converter, both = source.converter(job.hub, []), job.buffer(2 * size)
        for unit in layer:
            then(unit, both[:size], converter.make(unit, both[:size]), both[size:])
            count(int(catalog.sizes[unit]))

    layers = [list(group) for _, group in itertools.groupby(units, catalog.layers.__getitem__)]
    job.each(layers, work, min(MOST_WORKERS, os.cpu_count() or 1))


def _original(form: Form) -> str:
    return "the rounded original" if form.is_lossy else "the converted original"


def _writing(form: Form) -> AbstractContextManager[None]:
    remedy = "free some space and run the command again. What was built is kept."
    return attempt(f"write the {form.name} spine to", remedy, "the drive")
