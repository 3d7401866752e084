"""A checkpoint folder that the user already has, read in place and never written."""

import os
from collections.abc import Mapping
from pathlib import Path

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.safetensors import LARGEST_SMALL_FILE
from deltafin.tiers.catalog.units import Catalog, Extent
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.aligned_reads import AlignedRead, align_read, follow, ranges_of

Stamp = tuple[int, int]
"""A file's size and its modification time in nanoseconds."""
MOST_REMEMBERED = 8192
"""More than the units of K3's spine, and a few megabytes."""


class Folder:
    """The folder as a `Checkpoint`. It notes the stamp of each file that it is asked about."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self.stamps: dict[str, Stamp | None] = {}

    @classmethod
    def is_unchanged(cls, path: str, stamps: Mapping[str, Stamp | None]) -> bool:
        folder = cls(Path(path))
        try:
            return all(folder.stamp(file) == was for file, was in stamps.items())
        except ModelError:
            return False

    def stamp(self, file: str) -> Stamp | None:
        try:
            return stamp_of((self.path / file).stat())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._unreadable(file, error) from error

    def size(self, file: str) -> int | None:
        stamp = self.stamps[file] = self.stamp(file)
        return stamp[0] if stamp else None

    def small_file(self, file: str) -> bytes | None:
        size = self.size(file)
        if size is None:
            return None
        if size > LARGEST_SMALL_FILE:
            raise ModelError(f"{self.path / file} is absurdly large: download it again.")
        return self.read(file, 0, size)

    def read(self, file: str, offset: int, length: int) -> bytes:
        try:
            with (self.path / file).open("rb") as handle:
                handle.seek(offset)
                return handle.read(length)
        except OSError as error:
            raise self._unreadable(file, error) from error

    def _unreadable(self, file: str, error: OSError) -> ModelError:
        return ModelError(
            f"Cannot read {self.path / file} ({error.strerror}): check the file and its drive."
        )


class InPlace:
    """Reads units from the folder's shards into slots."""

    def __init__(
        self,
        folder: Path,
        stamps: Mapping[str, Stamp | None],
        catalog: Catalog,
        checksums: Checksums,
    ) -> None:
        self._folder = folder
        self._stamps = {folder / file: stamps[file] for file in catalog.files}
        self._catalog = catalog
        self._checksums = checksums
        self._reads: dict[tuple[int, int], tuple[list[Extent], AlignedRead]] = {}

    def read(self, unit: int, slot: memoryview) -> Starts:
        (extents, aligned), key = self._aligned(unit, len(slot)), self._catalog.key
        # Twice, since a drive can return wrong bytes once and the right ones after.
        for _ in range(2):
            try:
                starts = follow(aligned, slot, self._check_stamp)
            except OSError as error:
                raise StoreError(
                    f"Cannot read unit {key(unit)} from {error.filename} ({error.strerror}): "
                    "check the file and its drive."
                ) from error
            if self._checksums.agrees(unit, payload.checksum(slot, starts, extents)):
                return starts
        raise StoreError(
            f"Unit {key(unit)} in {self._folder / self._catalog.files[extents[0].file]} differs "
            "from when it was first read: check the drive, and download that file again."
        )

    def _aligned(self, unit: int, slot_size: int) -> tuple[list[Extent], AlignedRead]:
        if (known := self._reads.get((unit, slot_size))) is None:
            extents = self._catalog.extents_of(unit)
            known = extents, align_read(ranges_of(self._folder, self._catalog, unit), slot_size)
            # Nothing is evicted: a pass is a cycle, which would push out what it needs next.
            if len(self._reads) < MOST_REMEMBERED:
                self._reads[unit, slot_size] = known
        return known

    def _check_stamp(self, path: Path, status: os.stat_result) -> None:
        if stamp_of(status) != self._stamps[path]:
            raise StoreError(f"{path} changed while it was in use: load the model again.")


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns
