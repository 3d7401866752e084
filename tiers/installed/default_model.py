"""The record of which model was set up last. Every command reads it, so it needs no NumPy."""

from pathlib import Path

import msgspec

from deltafin.tiers.system.files import read_record, write_record

VERSION = 1
FILE = "default.json"


class _Default(msgspec.Struct):
    version: int
    name: str


def default_name(models: Path) -> str | None:
    try:
        return read_record(models / FILE, _Default, VERSION).name
    except (FileNotFoundError, NotADirectoryError):
        return None


def set_default(models: Path, name: str | None) -> None:
    if name is None:
        (models / FILE).unlink(missing_ok=True)
    else:
        write_record(models / FILE, _Default(VERSION, name))
