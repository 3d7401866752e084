"""The record of the default model. Every command reads it, so it needs no NumPy."""

import contextlib
from pathlib import Path

import msgspec

from deltafin.tiers.errors import attempt
from deltafin.tiers.home import Home
from deltafin.tiers.system.records import DamagedError, encode_record, read_record, write_record

VERSION = 1
FILE = "default.json"
_REMEDY = "delete it, and choose the default model again with `deltafin setup MODEL`."


class _Default(msgspec.Struct):
    version: int
    name: str


def default_name(home: Home) -> str | None:
    """From the home, or else from the copy on its own drive."""
    try:
        return read_record(home.models / FILE, _Default, VERSION, _REMEDY).name
    except (FileNotFoundError, NotADirectoryError):
        return name_in(home.drive)
    except (DamagedError, OSError):
        if name := name_in(home.drive):
            return name
        raise


def name_in(folder: Path) -> str | None:
    """None unless the folder has a sound record."""
    try:
        return read_record(folder / FILE, _Default, VERSION).name
    except (DamagedError, OSError):
        return None


def encoded(name: str | None) -> bytes | None:
    return None if name is None else encode_record(_Default(VERSION, name))


def set_default(home: Home, name: str) -> None:
    with attempt(f"write {home.models / FILE}", "free some space, and run the command again."):
        write_record(home.models / FILE, _Default(VERSION, name))


def choose_default(home: Home, name: str) -> None:
    """Without the daemon, which renews the copies later. The one that stands in cannot wait."""
    set_default(home, name)
    if name_in(home.drive):
        with contextlib.suppress(OSError):
            write_record(home.drive / FILE, _Default(VERSION, name))


def unset_default(home: Home, name: str) -> None:
    """If it is that model. The copy goes first, or it would stand in. Raises OSError."""
    for folder in (home.drive, home.models):
        try:
            is_it = read_record(folder / FILE, _Default, VERSION).name == name
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            continue
        if is_it:
            (folder / FILE).unlink()
