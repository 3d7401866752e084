"""The checksums of a downloaded draft model's files."""

import contextlib
import hashlib
from pathlib import Path

import msgspec
import xxhash

from deltafin.tiers.system.files import PARTIAL
from deltafin.tiers.system.records import DamagedError, read_record, write_record

VERSION = 1
RECORD = "deltafin.json"


class _Record(msgspec.Struct):
    version: int
    files: dict[str, str | None]


def record_checksums(folder: Path) -> None:
    """Raises OSError."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != PARTIAL)
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.name != RECORD}
    write_record(folder / RECORD, _Record(VERSION, {n: _checksum(p) for n, p in files.items()}))


def damaged_files(folder: Path) -> list[Path]:
    """A copy of the first release has no checksums, and gains them here."""
    try:
        files = read_record(folder / RECORD, _Record, VERSION).files
    except (OSError, DamagedError):
        with contextlib.suppress(OSError):
            record_checksums(folder)
        return []
    return [folder / name for name, was in files.items() if _checksum(folder / name) != was]


def _checksum(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return None
