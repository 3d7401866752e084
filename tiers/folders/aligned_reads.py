"""Reads a unit from files that are not ours, whose offsets are unaligned."""

import itertools
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from deltafin.tiers.catalog.payload import EXTENT_ALIGNMENT, Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile, superset

OnFile = Callable[[Path, os.stat_result], None]


class ByteRange(NamedTuple):
    path: Path
    offset: int
    length: int


class _Move(NamedTuple):
    """A range's way into the slot."""

    part: ByteRange
    start: int
    page: int | None
    """Where its aligned superset is read, or None if that is outside the slot."""


class AlignedRead(NamedTuple):
    """How a unit gets into a slot of some size."""

    starts: Starts
    moves: list[tuple[Path, list[_Move]]]
    """In order, since a superset may cover the place of a later range. Neighbours share a file."""


def ranges_of(folder: Path, catalog: Catalog, unit: int) -> list[list[ByteRange]]:
    """Of a unit, in a folder that has the catalog's files."""
    return [[ByteRange(folder / catalog.files[f], *at)] for f, *at in catalog.extents_of(unit)]


def read_ranges(
    extents: Sequence[Sequence[ByteRange]], slot: memoryview, on_file: OnFile = lambda *_: None
) -> Starts:
    """Each extent is its ranges end to end. Raises OSError, with the file's name."""
    return follow(align_read(extents, len(slot)), slot, on_file)


def align_read(extents: Sequence[Sequence[ByteRange]], slot_size: int) -> AlignedRead:
    lengths = [sum(part.length for part in ranges) for ranges in extents]
    starts, moves, used = [], [], 0
    for number, (ranges, length) in enumerate(zip(extents, lengths, strict=True)):
        later = sum(round_up(n, EXTENT_ALIGNMENT) for n in lengths[number + 1 :])
        page, (_, room) = round_up(used, ALIGNMENT), superset(ranges[0].offset, length)
        if len(ranges) == 1 and page + room + later <= slot_size:
            start = page + ranges[0].offset % ALIGNMENT
            if start % 8:
                start -= start % EXTENT_ALIGNMENT
            moves.append(_Move(ranges[0], start, page))
        else:
            start = end = used
            for part in ranges:
                moves.append(_Move(part, end, None))
                end += part.length
        starts.append(start)
        used = round_up(start + length, EXTENT_ALIGNMENT)
    by_file = itertools.groupby(moves, lambda move: move.part.path)
    return AlignedRead(starts, [(path, list(own)) for path, own in by_file])


def follow(aligned: AlignedRead, slot: memoryview, on_file: OnFile) -> Starts:
    """`on_file` sees each file after it was read. Raises OSError, with the file's name."""
    for path, moves in aligned.moves:
        try:
            with DirectFile(path) as file:
                for move in moves:
                    _read(file, move, slot)
                on_file(path, file.stat())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
    return list(aligned.starts)


def _read(file: DirectFile, move: _Move, slot: memoryview) -> None:
    (_, offset, length), start, page = move
    first, room = superset(offset, length)
    lead = offset - first
    target = memoryview(mmap.mmap(-1, room)) if page is None else slot[page : page + room]
    file.read_into(target, first, lead + length)
    if page is None or start != page + lead:
        slot[start : start + length] = target[lead : lead + length]
