"""Where the system mounts volumes, and whether a path lies on one that is not there."""

import contextlib
import os
import pwd
import sys
from pathlib import Path


def mount_folders() -> list[Path]:
    if sys.platform == "darwin":
        return [Path("/Volumes")]
    folders = [Path("/media"), Path("/mnt")]
    with contextlib.suppress(KeyError):  # A container's user may have no name.
        name = pwd.getpwuid(os.getuid()).pw_name
        folders += [Path("/media", name), Path("/run/media", name)]
    return folders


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
