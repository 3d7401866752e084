"""Reads that go from the drive straight into a slot, past the system's page cache."""

import errno
import fcntl
import mmap
import os
from contextlib import AbstractContextManager
from pathlib import Path

from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.files import bypass_cache

ALIGNMENT = max(4096, mmap.PAGESIZE)
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)


def superset(offset: int, length: int) -> tuple[int, int]:
    """The offset and length of the smallest aligned range that holds the given one."""
    start = offset - offset % ALIGNMENT
    return start, round_up(offset + length, ALIGNMENT) - start


class DirectFile(AbstractContextManager["DirectFile"]):
    """A file open for aligned reads: direct where its file system allows, else buffered."""

    def __init__(self, path: Path) -> None:
        self._direct = bool(_O_DIRECT)
        try:
            self._descriptor = os.open(path, os.O_RDONLY | _O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._direct = False
            self._descriptor = os.open(path, os.O_RDONLY)
        self._is_uncached = bypass_cache(self._descriptor)

    @property
    def is_direct(self) -> bool:
        """Whether reads bypass the page cache, as far as they have shown."""
        return self._direct or self._is_uncached

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def stat(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def read_into(self, target: memoryview, offset: int, needed: int) -> None:
        """Fills at least `needed` bytes of `target`, whose tail may lie past the file's end."""
        done = 0
        while done < needed:
            try:
                count = os.preadv(self._descriptor, [target[done:]], offset + done)
            except OSError as error:
                # Some file systems accept the flag and then refuse the read.
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._direct = False
                flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags & ~_O_DIRECT)
                continue
            if count == 0:
                raise OSError(errno.EIO, "the file ends too early")
            done += count
