"""Small JSON records, each with a version and a checksum of its fields."""

import contextlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from deltafin.tiers.errors import StoreError
from deltafin.tiers.system.files import atomic_file, check_version, is_flipped, twice

CHECKSUM = "checksum"
MOVE_AWAY = "move it away and try again."

Record = TypeVar("Record", bound=msgspec.Struct)


class Versioned(msgspec.Struct):
    version: int


class DamagedError(StoreError):
    """A record is not what was written."""


def encode_record(record: msgspec.Struct | dict[str, Any]) -> bytes:
    fields = msgspec.json.decode(msgspec.json.encode(record))
    return msgspec.json.format(msgspec.json.encode(fields | {CHECKSUM: _checksum(fields)})) + b"\n"


def write_record(path: Path, record: msgspec.Struct, is_durable: bool = True) -> None:
    with atomic_file(path, is_durable) as file:
        file.write(encode_record(record))


def keep_file(path: Path, data: bytes, is_durable: bool = True) -> None:
    """Writes it unless it already has these bytes."""
    if contents_of(path) != data:
        with atomic_file(path, is_durable) as file:
            file.write(data)


def contents_of(path: Path) -> bytes | None:
    """None if it is absent or cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None


def read_record(path: Path, kind: type[Record], version: int, remedy: str = MOVE_AWAY) -> Record:
    """Raises DamagedError, NewerFormatError or OSError."""
    try:
        fields = checked_fields(path, twice(path.read_bytes), version)
        return msgspec.convert(fields, kind, str_keys=True)
    except ValueError as error:
        raise DamagedError(f"{path} is damaged ({error}): {remedy}") from error
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def checked_fields(path: Path, data: bytes, version: int | None) -> dict[str, Any]:
    """Raises ValueError if they are damaged. The first release wrote no checksums.

    `version` is the latest that is known. None takes any.
    """
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        found = msgspec.convert(fields, Versioned).version
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    stated = fields.pop(CHECKSUM, None)
    if version is not None:
        # The checksum tells a flipped bit in the version from a later release's work.
        before = (known for known in range(1, version + 1) if is_flipped(found, known))
        if not any(_checksum(fields | {"version": known}) == stated for known in before):
            check_version(path, found, version)
    if stated not in (None, _checksum(fields)):
        raise ValueError("its checksum is wrong")
    return fields


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(fields, order="sorted"))
