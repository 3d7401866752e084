"""Reads a unit from files that are not ours, whose offsets are unaligned."""

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import EXTENT_ALIGNMENT, Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile, superset
from deltafin.tiers.system.direct_reads import ASIDE, DirectRead, KnownFile, Move
from deltafin.tiers.system.hung_calls import HungCallGuard

OnFile = Callable[[Path, os.stat_result], None]


class ByteRange(NamedTuple):
    path: Path
    offset: int
    length: int


class AlignedRead(NamedTuple):
    """How a unit gets into a slot of some size."""

    starts: Starts
    moves: list[Move]
    """In order, since a superset may cover the place of a later range."""


def ranges_of(folder: Path, catalog: Catalog, unit: int) -> list[list[ByteRange]]:
    """Of a unit, in a folder that has the catalog's files."""
    return [[ByteRange(folder / catalog.files[f], *at)] for f, *at in catalog.extents_of(unit)]


def read_ranges(
    extents: Sequence[Sequence[ByteRange]], slot: memoryview, on_file: OnFile = lambda *_: None
) -> Starts:
    """Each extent is its ranges end to end. Raises OSError, with the file's name."""
    return follow(align_read(extents, len(slot)), slot, on_file)


def align_read(extents: Sequence[Sequence[tuple[Any, int, int]]], slot_size: int) -> AlignedRead:
    """Each range is a file, an offset and a length."""
    if len(extents) == 1 == len(extents[0]):  # As nearly every unit is, at a quarter of the cost.
        file, offset, length = extents[0][0]
        lead = offset % ALIGNMENT
        if not lead % 8 and lead + length + -(lead + length) % ALIGNMENT <= slot_size:
            return AlignedRead([lead], [(file, offset, length, 0, lead)])
    lengths = [sum([part[2] for part in ranges]) for ranges in extents]
    starts: Starts = []
    moves: list[Move] = []
    used, later = 0, sum([length + -length % EXTENT_ALIGNMENT for length in lengths])
    for ranges, length in zip(extents, lengths, strict=True):
        file, offset, _ = ranges[0]
        later -= length + -length % EXTENT_ALIGNMENT
        page, lead = used + -used % ALIGNMENT, offset % ALIGNMENT
        if len(ranges) == 1 and page + round_up(lead + length, ALIGNMENT) + later <= slot_size:
            start = page + lead
            if start % 8:
                start -= start % EXTENT_ALIGNMENT
            moves.append((file, offset, length, page, start))
        else:
            start = end = used
            for part in ranges:
                moves.append((*part, ASIDE, end))
                end += part[2]
        starts.append(start)
        used = round_up(start + length, EXTENT_ALIGNMENT)
    return AlignedRead(starts, moves)


def direct_read(
    files: Sequence[KnownFile],
    catalog: Catalog,
    checksums: Checksums,
    unit: int,
    slot_size: int,
    guard: HungCallGuard | None = None,
) -> DirectRead:
    """Of a unit that lies in the catalog's own files, which `files` has in order."""
    extents = catalog.extent_rows(unit)
    starts, moves = align_read([[(files[file], at, n)] for file, at, n in extents], slot_size)

    def accept(slot: memoryview, checksum: int | None) -> bool:
        return checksum is not None and checksums.agrees(unit, checksum)

    return DirectRead(moves, starts, [length for _, _, length in extents], accept, guard)


def follow(aligned: AlignedRead, slot: memoryview, on_file: OnFile) -> Starts:
    """`on_file` sees each file after it was read. Raises OSError, with the file's name."""
    for path, moves in itertools.groupby(aligned.moves, itemgetter(0)):
        try:
            with DirectFile(path) as file:
                for move in moves:
                    _read(file, move, slot)
                on_file(path, file.stat())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
    return list(aligned.starts)


def _read(file: DirectFile, move: Move, slot: memoryview) -> None:
    _, offset, length, page, start = move
    first, room = superset(offset, length)
    lead = offset - first
    target = memoryview(mmap.mmap(-1, room)) if page == ASIDE else slot[page : page + room]
    file.read_into(target, first, lead + length)
    if page == ASIDE or start != page + lead:
        slot[start : start + length] = target[lead : lead + length]
