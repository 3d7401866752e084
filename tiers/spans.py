"""Reads a unit from files that are not ours, whose offsets are unaligned."""

import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from deltafin.tiers.direct import ALIGNMENT, DirectFile, superset
from deltafin.tiers.payload import EXTENT_ALIGNMENT, Starts
from deltafin.tiers.sizes import round_up

OnFile = Callable[[Path, os.stat_result], None]


class Span(NamedTuple):
    path: Path
    offset: int
    length: int


def read_spans(
    extents: Sequence[Sequence[Span]], slot: memoryview, on_file: OnFile = lambda *_: None
) -> Starts:
    """Each extent is its spans end to end. Raises OSError, with the file's name."""
    lengths = [sum(span.length for span in spans) for spans in extents]
    starts, used = [], 0
    for number, (spans, length) in enumerate(zip(extents, lengths, strict=True)):
        later = sum(round_up(n, EXTENT_ALIGNMENT) for n in lengths[number + 1 :])
        page, (_, room) = round_up(used, ALIGNMENT), superset(spans[0].offset, length)
        if len(spans) == 1 and page + room + later <= len(slot):
            start = page + _read(spans[0], slot[page : page + room], on_file)
            if start % 8:
                aligned = start - start % EXTENT_ALIGNMENT
                slot[aligned : aligned + length] = slot[start : start + length]
                start = aligned
        else:
            start = end = used
            for span in spans:
                bounce = memoryview(mmap.mmap(-1, superset(span.offset, span.length)[1]))
                lead = _read(span, bounce, on_file)
                slot[end : end + span.length] = bounce[lead : lead + span.length]
                end += span.length
        starts.append(start)
        used = round_up(start + length, EXTENT_ALIGNMENT)
    return starts


def _read(span: Span, target: memoryview, on_file: OnFile) -> int:
    """Reads the aligned superset, and gives where the span starts in it."""
    lead = span.offset % ALIGNMENT
    try:
        with DirectFile(span.path) as file:
            file.read_into(target, span.offset - lead, lead + span.length)
            on_file(span.path, file.stat())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(span.path)) from error
    return lead
