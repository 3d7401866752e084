"""One model's units in one folder: a checked file for each."""

import contextlib
import os
import struct
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile
from deltafin.tiers.system.files import PARTIAL, atomic_file, check_version

VERSION = 1
SUFFIX = ".unit"
SET_ASIDE = ".bad"
MOST_FORMS = 8192

# Model, key, digest of the extents, payload length, checksum, version, magic.
_TRAILER = struct.Struct("<32s32sQQQI8s")
_EXTENT = struct.Struct("<QQQ")
_MAGIC = b"DELTAFIN"


class BadCopyError(StoreError):
    """A stored unit is not what was written."""


class FileForm(NamedTuple):
    """What is known of a unit's file without reading it."""

    path: str
    """Within a drive."""
    key: str
    starts: Starts
    lengths: list[int]
    file_size: int
    origin: int
    """Tells a unit from one of the same key in a catalog that was cut otherwise."""


def _form_of(model: str, catalog: Catalog, unit: int) -> FileForm:
    key, extents = catalog.key(unit), catalog.extent_rows(unit)
    # A folder a layer, since exFAT searches a folder from its start for every name.
    layer, dash, _ = key.partition("-")
    path = f"{model}/{layer if dash else 'ends'}/{key}{SUFFIX}"
    starts, end = payload.laid_out(extents)
    origin = xxhash.xxh3_64_intdigest(b"".join([_EXTENT.pack(*extent) for extent in extents]))
    return FileForm(path, key, starts, [n for _, _, n in extents], end + _TRAILER.size, origin)


class UnitFiles:
    """The methods take a drive's `root`, since its path can change."""

    def __init__(self, model: str, catalog: Catalog) -> None:
        self._model = model
        self._catalog = catalog
        self.form = lru_cache(MOST_FORMS)(partial(_form_of, model, catalog))

    def path(self, root: Path, unit: int) -> Path:
        return root / self.form(unit).path

    def file_size(self, unit: int) -> int:
        return self.form(unit).file_size

    def units(self, root: Path, sweep: bool) -> Iterator[int]:
        """Those that have a file. `sweep` deletes the half-written files that a crash left."""
        for folder, _, names in os.walk(root / self._model, onerror=_unless_absent):
            for name in names:
                if name in self._units:
                    yield self._units[name]
                elif sweep and name.endswith(PARTIAL):
                    with contextlib.suppress(OSError):
                        Path(folder, name).unlink()

    def read(self, root: Path, unit: int, slot: memoryview, offset: int, length: int) -> None:
        """Puts a part of the file at the same, aligned offset of the slot."""
        size = self.file_size(unit)
        with DirectFile(self.path(root, unit)) as file:
            if (found := file.stat().st_size) != size:
                raise BadCopyError(f"it has {found:,} bytes in place of {size:,}")
            file.read_into(slot[offset : offset + round_up(length, ALIGNMENT)], offset, length)

    def has_trailer(self, form: FileForm, slot: memoryview, checksum: int) -> bool:
        """Whether a file that was read whole ends as it should, if that is its checksum."""
        found = bytes(slot[form.file_size - _TRAILER.size : form.file_size])
        return found == self._trailer(form, checksum)

    def checked(self, unit: int, slot: memoryview) -> tuple[Starts, int]:
        """The starts and checksum of a file that was read whole."""
        form = self.form(unit)
        starts = list(form.starts)
        checksum = payload.checksum(slot, starts, self._catalog.extents_of(unit))
        if not self.has_trailer(form, slot, checksum):
            expected = self._trailer(form, checksum)
            *fields, version, magic = _TRAILER.unpack_from(slot, form.file_size - _TRAILER.size)
            # A flipped bit can raise the version too, but would leave the rest as it is.
            if magic == _MAGIC and fields != list(_TRAILER.unpack(expected)[:-2]):
                check_version(Path(f"{self._catalog.key(unit)}{SUFFIX}"), version, VERSION)
            raise BadCopyError("its bytes do not match its trailer")
        return starts, checksum

    def write(self, root: Path, unit: int, data: memoryview, starts: Starts, checksum: int) -> None:
        path = self.path(root, unit)
        # Not `parents=True`: a drive that is gone must not be made anew.
        (root / self._model).mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with atomic_file(path, is_durable=False) as file:
            for start, extent in zip(starts, self._catalog.extents_of(unit), strict=True):
                file.write(data[start : start + extent.length])
                file.write(bytes(-extent.length % payload.EXTENT_ALIGNMENT))
            file.write(self._trailer(self.form(unit), checksum))
        path.with_suffix(SET_ASIDE).unlink(missing_ok=True)

    def set_aside(self, root: Path, unit: int) -> None:
        path = self.path(root, unit)
        path.replace(path.with_suffix(SET_ASIDE))

    @cached_property
    def _units(self) -> dict[str, int]:
        return {f"{self._catalog.key(unit)}{SUFFIX}": unit for unit in range(len(self._catalog))}

    def _trailer(self, form: FileForm, checksum: int) -> bytes:
        names = self._model.encode(), form.key.encode()
        return _TRAILER.pack(*names, form.origin, sum(form.lengths), checksum, VERSION, _MAGIC)


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
