"""How far each trace file has been counted, known by its content and never by its name.

So a file that is renamed, copied or compressed is not counted again, and one that is emptied or
replaced is counted from its start.
"""

import contextlib
import heapq
import os
from typing import NamedTuple

import xxhash

from deltafin.warmer.traces.lines import BLOCK, Block, Stream, read_at

MOST_MARKS = 256
MOST_FILES = 1024
_WINDOW = 1024


class Bookmark(NamedTuple):
    """Where a counted line ends, its length, and a hash of its last bytes."""

    end: int
    length: int
    digest: int


Trail = list[Bookmark]
"""One file's marks in order: one for each line of a short file, and spread evenly in a long one."""


class Bookmarks:
    def __init__(self, trails: list[Trail]) -> None:
        self.trails = trails
        """The least recently seen first."""

    def find(self, stream: Stream) -> Trail:
        """The marks that hold in this file, which are kept. What is new begins at the last."""
        holding, size = self._holding(stream)
        old: Trail = []
        unmarked_to = 0
        for trail in self.trails:
            count = next((n for n, mark in enumerate(trail) if mark not in holding), len(trail))
            if count and (not old or trail[count - 1].end >= old[-1].end):
                old = trail[:count]
                unmarked_to = trail[count].end - trail[count].length if trail[count:] else 0
        new = old
        if old and size is not None and size <= unmarked_to:
            # The file was cut between two marks, or is a copy in the making: nothing is new.
            start = max(old[-1].end, size - BLOCK)
            data = read_at(stream, start, size - start)
            new = extended(old, Block(start, data[: data.rfind(b"\n") + 1]))
        self.replace(old, new)
        return new

    def replace(self, old: Trail, new: Trail) -> None:
        """Keeps a longer trail that began as `old` did, since its file may still exist."""
        if new:
            self.trails = [*(t for t in self.trails if t not in (old, new)), new][-MOST_FILES:]

    def _holding(self, stream: Stream) -> tuple[set[Bookmark], int | None]:
        """The marks that the file bears out, and its size if it ends before some other."""
        holding: set[Bookmark] = set()
        # Only forwards, since a compressed file goes back by starting over.
        waiting = [(trail[0], 0, trail) for trail in self.trails]
        heapq.heapify(waiting)
        start, window = 0, b""
        stream.seek(0)
        while waiting:
            mark, number, trail = heapq.heappop(waiting)
            first = max(0, mark.end - _WINDOW)
            window = window[first - start :]
            start = first
            window += read_at(stream, start + len(window), mark.end - start - len(window))
            if start + len(window) < mark.end:
                return holding, _size(stream)
            if xxhash.xxh3_64_intdigest(window[-mark.length :]) == mark.digest:
                holding.add(mark)
                if number + 1 < len(trail):
                    heapq.heappush(waiting, (trail[number + 1], number + 1, trail))
        return holding, None


def extended(trail: Trail, block: Block) -> Trail:
    """The trail of a file once `block` is counted too."""
    data, marks = block.data, list(trail)
    gap, end = block.end // (MOST_MARKS // 2) + 1, 0
    while end < len(data):
        # The first line always has a mark, which tells other files apart at once.
        end = data.find(b"\n", end + (gap - 1 if marks else 0)) + 1 or len(data)
        line = data[data.rfind(b"\n", 0, end - 1) + 1 : end]
        marks.append(
            Bookmark(block.start + end, len(line), xxhash.xxh3_64_intdigest(line[-_WINDOW:]))
        )
    if len(marks) <= MOST_MARKS:
        return marks
    spread = {mark.end // gap: mark for mark in marks[1:]}
    return [marks[0], *spread.values()]


def _size(stream: Stream) -> int:
    with contextlib.suppress(EOFError):
        stream.seek(0, os.SEEK_END)
    return stream.tell()
