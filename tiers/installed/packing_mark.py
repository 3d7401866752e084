"""What a model's folder remembers of packing."""

import contextlib
from pathlib import Path

import msgspec

from deltafin.tiers.errors import StoreError
from deltafin.tiers.system.records import read_record, write_record

VERSION = 1
MARK = "packing.json"


class PackingMark(msgspec.Struct):
    """That it exists says that the user knows what packing would gain."""

    version: int = VERSION
    is_begun: bool = False
    """`setup --pack` has run, so the drives may hold units even of a folder."""


def note_told(model_folder: Path) -> bool:
    """Whether this is the first time."""
    if (model_folder / MARK).exists():
        return False
    with contextlib.suppress(OSError):
        write_record(model_folder / MARK, PackingMark())
    return True


def note_begun(model_folder: Path) -> None:
    """Raises OSError."""
    write_record(model_folder / MARK, PackingMark(is_begun=True))


def is_begun(model_folder: Path) -> bool:
    try:
        return read_record(model_folder / MARK, PackingMark, VERSION).is_begun
    except FileNotFoundError:
        return False
    except (OSError, StoreError):
        return True  # Looking for units that are not there does no harm.
