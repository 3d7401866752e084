"""Saved pieces on the disk, a file each. Any number of processes share the folder, without locks.

A file is whole or absent, is named for its contents, and may vanish at any moment. It holds a
preamble, a header and the float32 arrays, and each of the last two has a checksum.
"""

import contextlib
import math
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import numpy as np
import xxhash

from deltafin.client.saved.prefix_index import Contents, SavedPiece
from deltafin.client.saved.prompt_folders import delete, prompt_folders
from deltafin.tiers.drives.volumes import prepare_private_folder
from deltafin.tiers.system import files as system_files
from deltafin.tiers.system.files import PARTIAL, NewerFormatError

VERSION = 1
SUFFIX = ".state"
MAGIC = b"DFSTATE\n"
PREAMBLE = struct.Struct("<8sIIQ")
"""The magic, the version, and the header's length and checksum."""
MOST_FILES = 4096

Result = TypeVar("Result")
File = tuple[Path, os.stat_result]


class _Header(msgspec.Struct):
    key: str
    piece: SavedPiece
    shapes: list[list[list[int]]]
    checksum: int


class _DamagedError(Exception):
    pass


class StateFiles:
    """One thread may `keep` while another uses the rest."""

    def __init__(
        self,
        folder: Path,
        key: str,
        cap: int,
        warn: Callable[[str], None],
        share: int | None = None,
    ) -> None:
        """`key` is the model's id, a dash, and a digest of all else that must match for reuse.

        `cap` is for the whole folder, and `share` for this model's part of it.
        """
        self.folder = folder
        self.key = key
        self._cap = cap
        self._share = cap if share is None else share
        self._warn = warn
        self._known: dict[str, SavedPiece | None] = {}
        self._written: deque[str] = deque()

    def pieces(self) -> list[SavedPiece]:
        while self._written:
            self._known.pop(self._written.popleft(), None)
        names = [path.name for path in self.folder.glob(f"{self.key}-*{SUFFIX}")]
        self._known = {name: self._known[name] for name in names if name in self._known}
        for name in set(names) - set(self._known):
            self._known[name] = self._reading(name, lambda file: self._header(file).piece)
        return [piece for piece in self._known.values() if piece]

    def read(self, piece: SavedPiece) -> Contents | None:
        """None if it is gone or damaged, and then `pieces` no longer lists it."""
        name = self._path(piece).name
        contents = self._reading(name, self._contents)
        if contents is None:
            self._known[name] = None
        return contents

    def keep(self, chain: Sequence[tuple[SavedPiece, Contents | None]], is_new: bool) -> None:
        """Writes those that are missing, as far as the cap allows, and marks all as used now.

        A new last piece is written in any case, since a file of its name may be damaged.
        """
        paths = [self._path(piece) for piece, _ in chain]
        for path, (piece, contents) in zip(paths, chain, strict=True):
            is_due = not path.exists() or (is_new and path == paths[-1] and not _is_newer(path))
            if is_due and not (contents and self._write(piece, contents, paths)):
                break
        # The first is the newest, so that a conversation is lost from its end.
        now = time.time_ns()
        for age, path in enumerate(paths):
            with contextlib.suppress(FileNotFoundError):
                os.utime(path, ns=(now - 1000 * age,) * 2)
        self._trim(0, ())  # Another process may have counted on the same room.

    def _path(self, piece: SavedPiece) -> Path:
        return self.folder / f"{self.key}-{piece.name}{SUFFIX}"

    def _write(self, piece: SavedPiece, contents: Contents, spared: Collection[Path]) -> bool:
        arrays = [array for cache in contents for array in cache]
        shapes = [[list(array.shape) for array in cache] for cache in contents]
        header = msgspec.msgpack.encode(_Header(self.key, piece, shapes, _checksum(arrays)))
        size = PREAMBLE.size + len(header) + sum(array.nbytes for array in arrays)
        prepare_private_folder(self.folder)
        if not self._trim(size, spared):
            return False
        path = self._path(piece)
        # Another process may take the unfinished file for its room, or clear the folder.
        # It has checksums and can be computed again, so it is not worth a full flush.
        with (
            contextlib.suppress(FileNotFoundError),
            system_files.atomic_file(path, is_durable=False) as file,
        ):
            file.write(PREAMBLE.pack(MAGIC, VERSION, len(header), xxhash.xxh3_64_intdigest(header)))
            file.writelines([header, *(array.data for array in arrays)])
        self._written.append(path.name)
        return True

    def _trim(self, coming: int, spared: Collection[Path]) -> bool:
        """Removes the least recently used, unless even that would not make the room."""
        files = sorted(state_files(self.folder), key=lambda file: file[1].st_mtime_ns)
        own = [file for file in files if _model(file[0].name) == _model(self.key)]
        if (first := _victims(own, self._share - coming, spared)) is None:
            return False
        left = [file for file in files if file[0] not in first]
        if (second := _victims(left, self._cap - coming, spared)) is None:
            return False
        for path in first | second:
            path.unlink(missing_ok=True)
        return True

    def _reading(self, name: str, read: Callable[[BinaryIO], Result]) -> Result | None:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                return read(file)
        except FileNotFoundError:
            pass
        except NewerFormatError as error:
            self._warn(str(error))
        except (OSError, _DamagedError):
            self._warn(f"The saved state {path} is damaged, so that part is computed again.")
            with contextlib.suppress(OSError):
                path.unlink()
        return None

    def _header(self, file: BinaryIO) -> _Header:
        length, checksum = _preamble(file)
        data = file.read(length)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise _DamagedError
        header = msgspec.msgpack.decode(data, type=_Header)
        if header.key != self.key or self._path(header.piece).name != Path(file.name).name:
            raise _DamagedError
        return header

    def _contents(self, file: BinaryIO) -> Contents:
        header = self._header(file)
        count = sum(math.prod(shape) for cache in header.shapes for shape in cache)
        values = np.fromfile(file, np.float32, count)
        if len(values) != count or _checksum([values]) != header.checksum:
            raise _DamagedError
        contents, start = [], 0
        for cache in header.shapes:
            arrays = []
            for shape in cache:
                arrays.append(values[start : (start := start + math.prod(shape))].reshape(shape))
            contents.append(arrays)
        return contents


def forget_removed(folder: Path, models: Path, is_strict: bool = False) -> None:
    """Deletes the states of models that were removed, or whose checkpoint folder has changed."""
    for path, _ in state_files(folder):
        with contextlib.suppress(FileNotFoundError if is_strict else OSError):
            if not (models / _model(path.name)).is_dir() and not _is_newer(path):
                path.unlink()
    for path in prompt_folders(folder):
        with contextlib.suppress(FileNotFoundError if is_strict else OSError):
            if not (models / _model(path.name)).is_dir():
                delete(path)


def state_files(folder: Path) -> Iterator[File]:
    """Those of every model, with what killed processes left unfinished."""
    for path in folder.glob(f"*{SUFFIX}*"):
        if path.suffix in (SUFFIX, PARTIAL):
            with contextlib.suppress(FileNotFoundError):
                yield path, path.stat()


def _model(name: str) -> str:
    return name.partition("-")[0]


def _victims(files: list[File], room: int, spared: Collection[Path]) -> set[Path] | None:
    """The first files, without which the rest fit in the room. None if they never do."""
    size, victims = sum(status.st_size for _, status in files), set[Path]()
    for path, status in files:
        is_over = size > room or len(files) - len(victims) > MOST_FILES
        if is_over and path not in spared and not _is_newer(path):
            victims.add(path)
            size -= status.st_size
    return victims if size <= room else None


def _preamble(file: BinaryIO) -> tuple[int, int]:
    data = file.read(PREAMBLE.size)
    if len(data) < PREAMBLE.size or not data.startswith(MAGIC):
        raise _DamagedError
    _, version, length, checksum = PREAMBLE.unpack(data)
    if not system_files.is_flipped(version, VERSION):
        system_files.check_version(Path(file.name), version, VERSION)
    if version != VERSION or length > os.fstat(file.fileno()).st_size:
        raise _DamagedError
    return length, checksum


def _is_newer(path: Path) -> bool:
    try:
        with contextlib.suppress(OSError, _DamagedError), path.open("rb") as file:
            _preamble(file)
    except NewerFormatError:
        return True
    return False


def _checksum(arrays: Sequence[np.ndarray]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(array.data)
    return digest.intdigest()
