"""Each unit's checksum as it was fetched, or as it was first read in place."""

import contextlib
import os
import struct
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

import xxhash

from deltafin.tiers.system.files import check_version, is_flipped, open_private

VERSION = 1
CHECKSUMS = "checksums"
_ENTRY = struct.Struct("<QQ")
_HEADER = struct.Struct("<8sQ")
_MAGIC = b"DFLEDGER"


class Checksums:
    """A header, then an entry for each unit: its checksum, and a seal over unit and checksum.

    An entry that is torn, damaged or still empty has the wrong seal, and counts as unrecorded.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def agrees(self, unit: int, checksum: int) -> bool:
        """Whether `checksum` is that of the unit's first read, which this may be."""
        recorded = self.recorded(unit)
        if recorded is None:
            self.record(unit, checksum)
        return recorded in (None, checksum)

    def recorded(self, unit: int) -> int | None:
        try:
            descriptor = self._descriptor or self._open()
            data = os.pread(descriptor, _ENTRY.size, _HEADER.size + unit * _ENTRY.size)
        except OSError:
            return None
        checksum, seal = _ENTRY.unpack(data.ljust(_ENTRY.size, b"\0"))
        return int(checksum) if seal == _seal(unit, checksum) else None

    def unrecorded(self, units: Iterable[int]) -> list[int]:
        return [unit for unit in units if self.recorded(unit) is None]

    def record(self, unit: int, checksum: int) -> None:
        entry = _ENTRY.pack(checksum, _seal(unit, checksum))
        # On a full disk the answer goes on, and a later read records the entry.
        with contextlib.suppress(OSError):
            os.pwrite(self._open(), entry, _HEADER.size + unit * _ENTRY.size)

    def forget(self) -> None:
        """Its file has been deleted."""
        self._descriptor = None

    def _open(self) -> int:
        """At the first use: a model that is only looked at has no folder for it."""
        with self._lock:
            if self._descriptor is None:
                descriptor = open_private(str(self._path), os.O_RDWR | os.O_CREAT)
                weakref.finalize(self, os.close, descriptor)
                header = os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
                magic, version = _HEADER.unpack(header)
                if magic == _MAGIC and not is_flipped(version, VERSION):
                    check_version(self._path, version, VERSION)
                else:
                    os.pwrite(descriptor, _HEADER.pack(_MAGIC, VERSION), 0)
                self._descriptor = descriptor
            return self._descriptor


def _seal(unit: int, checksum: int) -> int:
    return xxhash.xxh3_64_intdigest(_ENTRY.pack(unit, checksum))
