"""Where the system mounts volumes, and whether a path lies on one that is not there."""

import contextlib
import os
import pwd
import sys
from pathlib import Path


def mount_folders() -> list[Path]:
    if sys.platform == "darwin":
        return [Path("/Volumes")]
    own = [Path(root, name) for root in ("/media", "/run/media") for name in _user_names()]
    return [Path("/media"), Path("/mnt"), *own]


def absent_volume(path: Path) -> Path | None:
    """The mount point above `path`, if that is missing, or empty with nothing mounted on it.

    What was made there would fill the boot disk, and be hidden when the volume comes back.
    """
    folders = mount_folders()
    for point in Path(os.path.realpath(path)).parents:
        if os.path.ismount(point):
            return None
        if point.parent in folders and not os.path.ismount(point.parent) and _is_bare(point):
            return point
    return None


def _is_bare(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return not any(folder.iterdir())
    return True


def _user_names() -> list[str]:
    try:
        return [pwd.getpwuid(os.getuid()).pw_name]
    except KeyError:
        return []
