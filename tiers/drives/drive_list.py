"""The list of a home's drives as it is stored: in the home, and as a copy on each drive."""

from pathlib import Path

import msgspec

from deltafin.tiers.drives.drive import LIST, DriveRecord
from deltafin.tiers.home import Home
from deltafin.tiers.system.records import DamagedError, read_record

VERSION = 1
_REMEDY = "move it away, then name each of your drives again with `deltafin drives add PATH`."


class DriveList(msgspec.Struct, omit_defaults=True):
    version: int
    home: DriveRecord
    added: list[DriveRecord]
    owner: str = ""
    """In a copy: the path of the home."""
    id: str = ""
    """In a copy on an added drive: that drive's, which stands in for a lost marker."""


def read_list(home: Home) -> DriveList | None:
    """The home's, or else the copy on its own drive. None if it never had one."""
    try:
        return read_record(home.drives, DriveList, VERSION, _REMEDY)
    except (FileNotFoundError, NotADirectoryError):
        return read_copy(home.drive)
    except (DamagedError, OSError):
        if copy := read_copy(home.drive):
            return copy
        raise


def read_copy(root: Path) -> DriveList | None:
    try:
        return read_record(root / LIST, DriveList, VERSION)
    except (DamagedError, OSError):
        return None


def is_of_other_home(copy: DriveList, home: Home) -> bool:
    """Whether another home, which still exists, counts on the drive that has this copy."""
    if copy.owner in ("", str(home.root)):
        return False
    try:
        theirs = read_list(Home(Path(copy.owner)))
    except (DamagedError, OSError):
        return True
    return theirs is not None and any(entry.id == copy.id for entry in theirs.added)
