"""The drive tier: a folder with one checked file for each unit."""

import contextlib
import os
import secrets
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from deltafin.tiers import payload
from deltafin.tiers.catalog import Catalog, Extent, Indices
from deltafin.tiers.direct import ALIGNMENT, DirectFile
from deltafin.tiers.errors import StoreError
from deltafin.tiers.files import PARTIAL, atomic_file, private_folder, read_record, write_record
from deltafin.tiers.payload import Starts
from deltafin.tiers.sizes import round_up

VERSION = 1
MARKER = "drive.json"
SUFFIX = ".unit"
SET_ASIDE = ".bad"
LARGEST_FLOOR = 10_000_000_000

# Model, key, digest of the extents, payload length, checksum, version, magic.
_TRAILER = struct.Struct("<32s32sQQQI8s")
_MAGIC = b"DELTAFIN"


class Marker(msgspec.Struct):
    """Says that a folder is a drive, and which, under whatever path it is mounted."""

    version: int
    id: str


class BadCopyError(StoreError):
    """A stored unit is not what was written."""


@dataclass(frozen=True)
class Space:
    free: int
    floor: int
    """What is left free for the system and its user."""
    block: int

    @property
    def room(self) -> int:
        return self.free - self.floor

    def needed(self, sizes: Indices) -> int:
        """For units of these sizes: each file has a trailer, and takes whole blocks."""
        return int((-(-(sizes + payload.TRAILER_ROOM) // self.block)).sum()) * self.block


def _space(path: Path) -> Space:
    status = os.statvfs(next(folder for folder in (path, *path.parents) if folder.exists()))
    block = status.f_frsize
    return Space(status.f_bavail * block, min(LARGEST_FLOOR, status.f_blocks * block // 50), block)


class Drive:
    def __init__(self, root: Path) -> None:
        self.root = root

    def prepare(self) -> None:
        """Makes the drive if it is new. Only the daemon calls it, as the store's one writer."""
        private_folder(self.root)
        try:
            read_record(self.root / MARKER, Marker, VERSION)
        except FileNotFoundError:
            write_record(self.root / MARKER, Marker(VERSION, secrets.token_hex(8)))

    def space(self) -> Space:
        return _space(self.root)

    def remove(self, model: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.root / model)

    def shelf(self, model: str, catalog: Catalog) -> "Shelf":
        return Shelf(self.root / model, model, catalog)


class Shelf:
    """One model's units on one drive."""

    def __init__(self, folder: Path, model: str, catalog: Catalog) -> None:
        self._folder = folder
        self._model = model
        self._catalog = catalog

    def path(self, unit: int) -> Path:
        key = self._catalog.key(unit)
        # A folder a layer, since exFAT searches a folder from its start for every name.
        layer, dash, _ = key.partition("-")
        return self._folder / (layer if dash else "ends") / f"{key}{SUFFIX}"

    def units(self) -> set[int]:
        """Those that have a file."""
        keys = {
            name.removesuffix(SUFFIX) for _, _, names in os.walk(self._folder) for name in names
        }
        if not keys:
            return set()
        return {unit for unit in range(len(self._catalog)) if self._catalog.key(unit) in keys}

    def has_room(self, unit: int) -> bool:
        return _space(self._folder).room >= int(self._catalog.sizes[unit])

    def sweep(self) -> None:
        """Deletes the half-written files that a crash left."""
        for path in self._folder.glob(f"*/*{PARTIAL}"):
            with contextlib.suppress(OSError):
                path.unlink()

    def read(self, unit: int, slot: memoryview) -> Starts:
        extents = self._catalog.extents_of(unit)
        starts, end = payload.packed(extents)
        size = end + _TRAILER.size
        with DirectFile(self.path(unit)) as file:
            if (found := file.stat().st_size) != size:
                raise BadCopyError(f"it has {found:,} bytes in place of {size:,}")
            file.read_into(slot[: round_up(size, ALIGNMENT)], 0, size)
        if slot[end:size] != self._trailer(unit, slot, starts, extents):
            raise BadCopyError("its bytes do not match its trailer")
        return starts

    def write(self, unit: int, slot: memoryview, starts: Starts) -> None:
        extents = self._catalog.extents_of(unit)
        path = self.path(unit)
        # Not `parents=True`: a drive that is gone must not be made anew.
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with atomic_file(path) as file:
            for start, extent in zip(starts, extents, strict=True):
                file.write(slot[start : start + extent.length])
                file.write(bytes(-extent.length % payload.EXTENT_ALIGNMENT))
            file.write(self._trailer(unit, slot, starts, extents))
        path.with_suffix(SET_ASIDE).unlink(missing_ok=True)

    def set_aside(self, unit: int) -> None:
        path = self.path(unit)
        with contextlib.suppress(OSError):
            path.replace(path.with_suffix(SET_ASIDE))

    def _trailer(self, unit: int, slot: memoryview, starts: Starts, extents: list[Extent]) -> bytes:
        # The digest tells a unit from one of the same key in a catalog that was cut otherwise.
        origin = xxhash.xxh3_64_intdigest(b"".join(struct.pack("<QQQ", *e) for e in extents))
        return _TRAILER.pack(
            self._model.encode(),
            self._catalog.key(unit).encode(),
            origin,
            sum(extent.length for extent in extents),
            payload.checksum(slot, starts, extents),
            VERSION,
            _MAGIC,
        )
