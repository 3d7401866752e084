"""The checksums of weights that are read in place, recorded at each unit's first read."""

import contextlib
import os
import struct
import weakref
from pathlib import Path

import xxhash

from deltafin.tiers.files import check_version, open_private

VERSION = 1
_ENTRY = struct.Struct("<QQ")
_HEADER = struct.Struct("<8sQ")
_MAGIC = b"DFLEDGER"


class Ledger:
    """A header, then an entry for each unit: its checksum, and a seal over unit and checksum.

    An entry that is torn, damaged or still empty has the wrong seal, and counts as unrecorded.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = open_private(str(path), os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, os.close, self._descriptor)
        magic, version = _HEADER.unpack(self._read(0))
        if magic == _MAGIC:
            check_version(path, version, VERSION)
        else:
            self._write(0, _HEADER.pack(_MAGIC, VERSION))

    def agrees(self, unit: int, checksum: int) -> bool:
        """Whether `checksum` is that of the unit's first read, which this may be."""
        offset = _HEADER.size + unit * _ENTRY.size
        recorded, seal = _ENTRY.unpack(self._read(offset))
        if seal == _seal(unit, recorded):
            return bool(recorded == checksum)
        self._write(offset, _ENTRY.pack(checksum, _seal(unit, checksum)))
        return True

    def _read(self, offset: int) -> bytes:
        return os.pread(self._descriptor, _ENTRY.size, offset).ljust(_ENTRY.size, b"\0")

    def _write(self, offset: int, data: bytes) -> None:
        # On a full disk the answer goes on, and a later read records the entry.
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, data, offset)


def _seal(unit: int, checksum: int) -> int:
    return xxhash.xxh3_64_intdigest(_ENTRY.pack(unit, checksum))
