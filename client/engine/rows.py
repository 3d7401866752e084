"""A long prompt's rows while they wait: the first in memory, and the rest in checksummed files."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from io import FileIO

import msgspec
import numpy as np
import xxhash

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import row_slices
from deltafin.client.kernels.conversions import concatenated
from deltafin.tiers.system.files import bypass_cache, twice

STORED_ROWS = 256
"""In each block that is written from memory, so that any chunk can be read without much else."""


class RowFileError(Exception):
    """The file has failed, and the rows can be computed again without it."""


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RowFileError(error.strerror or str(error)) from error


class RowBlock(msgspec.Struct, frozen=True, array_like=True):
    """An array in a file."""

    offset: int
    shape: list[int]
    dtype: str
    checksum: int


class RowFile:
    """Blocks end to end. It is closed once nothing refers to it."""

    def __init__(self, file: FileIO, name: str = "") -> None:
        """One without a `name` has been unlinked."""
        self.file, self.name = file, name
        weakref.finalize(self, file.close)
        bypass_cache(file.fileno())

    def append(self, array: Array) -> RowBlock:
        array = np.ascontiguousarray(array)
        left = array.reshape(-1).view(np.uint8).data
        checksum = xxhash.xxh3_64_intdigest(left)
        with file_errors():
            offset = self.file.seek(0, 2)
            while left:
                left = left[self.file.write(left) :]
        return RowBlock(offset, list(array.shape), array.dtype.str, checksum)

    def read(self, block: RowBlock) -> Array:
        array = np.empty(block.shape, block.dtype)
        data = array.reshape(-1).view(np.uint8).data

        def fill() -> int | None:
            self.file.seek(block.offset)
            return self.file.readinto(data)

        with file_errors():
            if twice(fill) != len(data) or xxhash.xxh3_64_intdigest(data) != block.checksum:
                raise RowFileError("it is damaged")
        return array


NewFile = Callable[[], RowFile]
Allocate = Callable[[int, int], Array]


def allocate(rows: int, width: int) -> Array:
    return np.empty((rows, width), np.float32)


class Rows:
    """[rows, width], written by chunks, none of which straddles `in_memory`."""

    def __init__(self, in_memory: int, new_file: NewFile, memory: Allocate = allocate) -> None:
        self.file: RowFile | None = None
        self.blocks: dict[int, RowBlock] = {}
        """By their first rows."""
        self._in_memory, self._new_file, self._memory = in_memory, new_file, memory
        self._head: Array = allocate(0, 0)
        self._count = 0

    @staticmethod
    def of(array: Array, new_file: NewFile) -> "Rows":
        rows = Rows(len(array), new_file)
        rows._head, rows._count = array, len(array)
        return rows

    @staticmethod
    def stored(file: RowFile, blocks: dict[int, RowBlock], in_memory: int) -> "Rows":
        """All blocks are checked, and the first rows brought into memory."""
        rows = Rows(in_memory, lambda: file)
        rows.file, rows.blocks = file, blocks
        for first, block in sorted(blocks.items()):
            if len(own := file.read(block)[: max(0, in_memory - first)]):
                rows.append(own)
        return rows

    @property
    def size(self) -> int:
        """In memory."""
        return self._head.nbytes

    def append(self, chunk: Array) -> None:
        start, end = self._count, self._count + len(chunk)
        if end > self._in_memory:
            self.blocks[start] = self._file().append(chunk)
        else:
            if not start:
                self._head = self._memory(self._in_memory, chunk.shape[1])
            self._head[start:end] = chunk
        self._count = end

    def __getitem__(self, rows: slice) -> Array:
        if rows.stop <= len(self._head):
            return self._head[rows]
        start = max(rows.start, len(self._head))
        parts = [
            self._file().read(block)[max(0, start - first) : rows.stop - first]
            for first, block in sorted(self.blocks.items())
            if first < rows.stop and start < first + block.shape[0]
        ]
        return concatenated([self._head[rows]] * (start > rows.start) + parts, 0)

    def store(self) -> RowFile:
        """Writes those that are only in memory, too."""
        if 0 not in self.blocks:
            parts = row_slices(len(self._head), STORED_ROWS)
            # All at once, since the first block stands for all.
            self.blocks |= {rows.start: self._file().append(self._head[rows]) for rows in parts}
        return self._file()

    def _file(self) -> RowFile:
        self.file = self.file or self._new_file()
        return self.file


class ScatteredRows:
    """Rows that come in any order, and are then taken by chunks, each once."""

    def __init__(
        self, chunk: int, in_memory: int, new_file: NewFile, memory: Allocate = allocate
    ) -> None:
        self._chunk, self._in_memory, self._new_file = chunk, in_memory, new_file
        self._memory = memory
        self._head: Array = allocate(0, 0)
        self._file: RowFile | None = None
        self._pieces: dict[int, list[tuple[Array, RowBlock]]] = defaultdict(list)

    def put(self, places: Array, values: Array) -> None:
        if not self._head.shape[1]:
            self._head = self._memory(self._in_memory, values.shape[1])
        is_near = places < self._in_memory
        if is_near.all():
            self._head[places] = values
            return
        self._head[places[is_near]] = values[is_near]
        self._file = self._file or self._new_file()
        chunks = np.where(is_near, -1, places // self._chunk)
        for chunk in np.unique(chunks[~is_near]).tolist():
            own = chunks == chunk
            self._pieces[chunk].append((places[own], self._file.append(values[own])))

    def take(self, rows: slice) -> Array:
        if rows.stop <= self._in_memory:
            return self._head[rows]
        assert self._file
        found = allocate(rows.stop - rows.start, self._head.shape[1])
        for places, block in self._pieces.pop(rows.start // self._chunk):
            found[places - rows.start] = self._file.read(block)
        return found
