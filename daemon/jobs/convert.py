"""Replaces upstream's legacy `.npz` experts with raw files: the one change made to an import."""

import contextlib
import os
import stat
from functools import partial
from pathlib import Path

from deltafin.daemon.jobs.context import MOST_NAMED, JobContext
from deltafin.tiers.errors import attempt
from deltafin.tiers.folders.aligned_reads import ByteRange, read_ranges
from deltafin.tiers.folders.upstream import EXPERTS, Upstream
from deltafin.tiers.sources.imported import ImportedFolder
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system.files import PARTIAL, atomic_file

WORKERS = 2


def convert_legacy(job: JobContext, source: RepoSource, only: Path | None = None) -> list[str]:
    """Of one imported folder or all. It needs room for an expert at a time, and resumes."""
    lines = []
    for each in source.imports:
        if isinstance(each.files, Upstream) and only in (None, each.folder):
            lines += _convert_folder(job, source, each, each.files)
    return lines


def _convert_folder(
    job: JobContext, source: RepoSource, found: ImportedFolder, files: Upstream
) -> list[str]:
    sizes, units, left = source.catalog.sizes, sorted(files.legacy), []
    count = job.counter("Converting legacy experts", int(sizes[units].sum()))
    for path in found.guard.each((found.folder / EXPERTS).glob(f"L*-E*.bin.*{PARTIAL}")):
        with contextlib.suppress(OSError):
            path.unlink()

    def convert(unit: int) -> None:
        slot = job.buffer(2 * int(sizes[unit]) + 65536)
        remedy = "it must be writable, with room for an expert. Nothing is lost."
        with attempt(f"convert in {found.folder}", remedy):
            if why := found.guard.call(partial(_convert, files, unit, slot)):
                left.append(why)
        count(int(sizes[unit]))

    job.each(units, convert, WORKERS)
    return [f"Converted {len(units) - len(left):,} legacy experts.", *sorted(left)[:MOST_NAMED]]


def _convert(files: Upstream, unit: int, slot: memoryview) -> str | None:
    """Says why the legacy file stays, if it does."""
    legacy, raw = files.path(unit, ".npz"), files.path(unit, ".bin")
    try:
        data = files.unpack(unit)
    except OSError as error:
        return f"{legacy} stays, since {error.strerror}."
    is_new = not files.has_raw(unit)
    if is_new:
        status = legacy.stat()
        with atomic_file(raw) as file:
            file.write(data)
            file.flush()
            # A newer file would count as one that came after the import.
            os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        with contextlib.suppress(OSError):  # exFAT has no modes.
            raw.chmod(stat.S_IMODE(status.st_mode))
    (start,) = read_ranges([[ByteRange(raw, 0, len(data))]], slot)
    if bytes(slot[start : start + len(data)]) != data:
        if is_new:
            raw.unlink()  # It would win over the good one.
        return f"{legacy} stays, since {raw.name} does not read the same."
    legacy.unlink()
    files.legacy.discard(unit)
    return None
