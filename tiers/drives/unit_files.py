"""One model's units in one folder: a checked file for each."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile
from deltafin.tiers.system.files import atomic_file, check_version, is_leftover

PLAIN_VERSION, VERSION = 1, 2
"""A packed file has the later one."""
SUFFIX = ".unit"
SET_ASIDE = ".bad"
MOST_FORMS = 8192

# Model, key, digest of the extents, payload length, checksum, version, magic.
_TRAILER = struct.Struct("<32s32sQQQI8s")
_ORIGINAL = struct.Struct("<Q")
"""Follows a packed unit: the checksum of what it unpacks to."""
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
    is_packed: bool


class Contents(NamedTuple):
    """A unit in memory, as a file has it or is to have it."""

    data: memoryview
    starts: Starts
    checksum: int
    """Of the original payload, packed or not."""
    is_packed: bool = False


def _form_of(model: str, catalog: Catalog, packing: Packing, unit: int, packed: bool) -> FileForm:
    key, extents = catalog.key(unit), catalog.extent_rows(unit)
    # A folder a layer, since exFAT searches a folder from its start for every name.
    layer, dash, _ = key.partition("-")
    path = f"{model}/{layer if dash else 'ends'}/{key}{SUFFIX}"
    origin = xxhash.xxh3_64_intdigest(b"".join([_EXTENT.pack(*extent) for extent in extents]))
    if packed:
        extents = [(0, 0, int(packing.sizes[unit]) + _ORIGINAL.size)]
    starts, end = payload.laid_out(extents)
    lengths = [length for _, _, length in extents]
    return FileForm(path, key, starts, lengths, end + _TRAILER.size, origin, packed)


class UnitFiles:
    """The methods take a drive's `root`, since its path can change.

    A packed file has the same name as a plain one, so that one rename converts it. Its size tells.
    """

    def __init__(self, model: str, catalog: Catalog) -> None:
        self._model = model
        self._catalog = catalog
        self.packing = Packing(catalog)
        self.form = lru_cache(MOST_FORMS)(partial(_form_of, model, catalog, self.packing))

    def path(self, root: Path, unit: int) -> Path:
        return root / self.form(unit, False).path

    def has_size(self, root: Path, form: FileForm) -> bool:
        try:
            return (root / form.path).stat().st_size == form.file_size
        except OSError:
            return False  # A read will say what is wrong.

    def units(self, root: Path, sweep: bool) -> Iterator[tuple[int, bool]]:
        """Those that have a file, each with whether it is packed.

        `sweep` deletes the half-written files that a crash left.
        """
        for folder, _, names in os.walk(root / self._model, onerror=_unless_absent):
            for name in names:
                if (unit := self._units.get(name)) is not None:
                    may_be = bool(self.packing.sizes[unit])
                    yield unit, may_be and self.has_size(root, self.form(unit, True))
                elif sweep and is_leftover(name):
                    with contextlib.suppress(OSError):
                        Path(folder, name).unlink()

    def read(self, root: Path, form: FileForm, slot: memoryview, offset: int, length: int) -> None:
        """Puts a part of the file at the same, aligned offset of the slot."""
        with DirectFile(root / form.path) as file:
            if (found := file.stat().st_size) != form.file_size:
                raise BadCopyError(f"it has {found:,} bytes in place of {form.file_size:,}")
            file.read_into(slot[offset : offset + round_up(length, ALIGNMENT)], offset, length)

    def vouched(self, form: FileForm, slot: memoryview, checksum: int) -> int | None:
        """The original payload's checksum, if a file that was read whole ends as it should."""
        found = bytes(slot[form.file_size - _TRAILER.size : form.file_size])
        if found != self._trailer(form, checksum):
            return None
        if form.is_packed:
            (checksum,) = _ORIGINAL.unpack_from(slot, form.lengths[0] - _ORIGINAL.size)
        return checksum

    def checked(self, form: FileForm, slot: memoryview) -> Contents:
        """Of a file that was read whole."""
        spans = _spans(form.starts, form.lengths)
        checksum = payload.checksum_of(slot[at : at + length] for at, length in spans)
        if (original := self.vouched(form, slot, checksum)) is None:
            expected = self._trailer(form, checksum)
            *fields, version, magic = _TRAILER.unpack_from(slot, form.file_size - _TRAILER.size)
            # A flipped bit can raise the version too, but would leave the rest as it is.
            if magic == _MAGIC and fields != list(_TRAILER.unpack(expected)[:-2]):
                check_version(Path(f"{form.key}{SUFFIX}"), version, VERSION)
            raise BadCopyError("its bytes do not match its trailer")
        return Contents(slot, list(form.starts), original, form.is_packed)

    def packed(self, unit: int, plain: Contents) -> Contents:
        """In new memory, or as it is if it does not shrink."""
        if self.packing.sizes[unit] and can_pack():
            data = self.packing.scratch(unit)
            if self.packing.pack(unit, plain.data, plain.starts, data):
                return Contents(data, [0], plain.checksum, is_packed=True)
        return plain

    def unpacked(self, unit: int, contents: Contents) -> Contents:
        """In the same memory. Raises BadCopyError unless it is then what was packed."""
        if not contents.is_packed:
            return contents
        slot = contents.data
        try:
            starts = self.packing.unpack(unit, memoryview(bytes(slot[: self._size(unit)])), slot)
        except StoreError as error:
            raise BadCopyError("its side list is damaged") from error
        if payload.checksum(slot, starts, self._catalog.extents_of(unit)) != contents.checksum:
            raise BadCopyError("it does not unpack to what was packed")
        return Contents(slot, starts, contents.checksum)

    def write(self, root: Path, unit: int, contents: Contents, reads_back: bool = False) -> None:
        """With `reads_back`, a file that it replaces stays until the new one has proved good."""
        data, starts, checksum, is_packed = contents
        form = self.form(unit, is_packed)
        path = root / form.path
        if is_packed:
            parts = [data[: self._size(unit)], memoryview(_ORIGINAL.pack(checksum))]
            checksum = payload.checksum_of(parts)
        else:
            parts = [data[at : at + length] for at, length in _spans(starts, form.lengths)]

        def read_back(temporary: Path) -> None:
            slot, written = self.packing.scratch(unit), form._replace(path=temporary.name)
            try:
                self.read(temporary.parent, written, slot, 0, form.file_size)
                self.unpacked(unit, self.checked(form, slot))
            except BadCopyError as error:
                raise OSError(errno.EIO, "it gives back other bytes than it took") from error

        # Not `parents=True`: a drive that is gone must not be made anew.
        (root / self._model).mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with atomic_file(path, is_durable=False, check=read_back if reads_back else None) as file:
            for part in parts:
                file.write(part)
                file.write(bytes(-len(part) % payload.EXTENT_ALIGNMENT))
            file.write(self._trailer(form, checksum))
        path.with_suffix(SET_ASIDE).unlink(missing_ok=True)

    def set_aside(self, root: Path, unit: int) -> None:
        path = self.path(root, unit)
        path.replace(path.with_suffix(SET_ASIDE))

    @cached_property
    def _units(self) -> dict[str, int]:
        return {f"{self._catalog.key(unit)}{SUFFIX}": unit for unit in range(len(self._catalog))}

    def _size(self, unit: int) -> int:
        return int(self.packing.sizes[unit])

    def _trailer(self, form: FileForm, checksum: int) -> bytes:
        names = self._model.encode(), form.key.encode()
        version = VERSION if form.is_packed else PLAIN_VERSION
        return _TRAILER.pack(*names, form.origin, sum(form.lengths), checksum, version, _MAGIC)


def _spans(starts: Starts, lengths: list[int]) -> Iterator[tuple[int, int]]:
    return zip(starts, lengths, strict=True)


def _unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
