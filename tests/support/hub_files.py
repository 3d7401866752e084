"""Holds the files that the local hub publishes, and names them as the hub does."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

_LARGEST_COPY = 64 << 20
_CHUNK = 1 << 20


class PublishedFile:
    """A file as it was when published. One too large to copy is read in place."""

    def __init__(self, path: Path):
        stat = path.stat()
        self.size = stat.st_size
        self.redirected = path.suffix == ".safetensors"
        self._path = path
        self._copy = path.read_bytes() if self.size <= _LARGEST_COPY else None
        self._sparse = self._copy is None and stat.st_blocks * 512 < self.size // 2

    @cached_property
    def etag(self) -> str:
        """The SHA-256 of a redirected file, and Git's blob id of any other."""
        if self._sparse:
            # Made up, since hashing a terabyte of holes would take many minutes.
            return hashlib.sha256(f"{self._path} {self.size}".encode()).hexdigest()
        digest = hashlib.sha256() if self.redirected else hashlib.sha1(b"blob %d\0" % self.size)
        for chunk in self.read(0, self.size):
            digest.update(chunk)
        return digest.hexdigest()

    def flip(self, offset: int) -> None:
        assert self.etag  # Fixed from now on.
        data = self._copy
        self._copy = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        if self._copy is not None:
            yield self._copy[start:stop]
            return
        with self._path.open("rb") as file:
            file.seek(start)
            for offset in range(start, stop, _CHUNK):
                yield file.read(min(_CHUNK, stop - offset))


def snapshot(folder: Path) -> dict[str, PublishedFile]:
    """Every file under `folder`, by its name in the repo."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    if not paths:
        raise FileNotFoundError(f"There is nothing to publish in {folder}.")
    return {path.relative_to(folder).as_posix(): PublishedFile(path) for path in paths}
