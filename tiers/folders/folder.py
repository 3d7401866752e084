"""A checkpoint folder that the user already has, read in place and never written."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.safetensors import LARGEST_SMALL_FILE
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.aligned_reads import direct_read, ranges_of, read_ranges
from deltafin.tiers.system.direct_reads import DirectRead, known_file
from deltafin.tiers.system.files import twice

Stamp = tuple[int, int]
"""A file's size and its modification time in nanoseconds."""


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

    def names(self) -> list[str]:
        with contextlib.suppress(OSError):
            return sorted(path.name for path in self.path.iterdir())
        return []

    def read(self, file: str, offset: int, length: int) -> bytes:
        def read() -> bytes:
            with (self.path / file).open("rb") as handle:
                handle.seek(offset)
                return handle.read(length)

        try:
            return twice(read)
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
        self._files = [known_file(path, *stamp or (0, 0)) for path, stamp in self._stamps.items()]
        self._reads: dict[tuple[int, int], DirectRead] = {}

    def direct(self, unit: int, slot_size: int) -> DirectRead:
        if (known := self._reads.get((unit, slot_size))) is None:
            known = direct_read(self._files, self._catalog, self._checksums, unit, slot_size)
            # The spine comes round at every pass, in a cycle that would defeat any eviction.
            if self._catalog.kinds[unit] is Kind.MATRIX:
                self._reads[unit, slot_size] = known
        return known

    def read(self, unit: int, slot: memoryview) -> Starts:
        extents, key = self._catalog.extents_of(unit), self._catalog.key
        ranges = ranges_of(self._folder, self._catalog, unit)
        # Twice, since a drive can return wrong bytes once and the right ones after.
        for _ in range(2):
            try:
                starts = read_ranges(ranges, slot, self._check_stamp)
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

    def _check_stamp(self, path: Path, status: os.stat_result) -> None:
        if stamp_of(status) != self._stamps[path]:
            raise StoreError(f"{path} changed while it was in use: load the model again.")


def device_of(folder: Path) -> int | None:
    try:
        return folder.stat().st_dev
    except OSError:
        return None


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns
