"""Whether what a command prints ends up where other users can read it."""

import contextlib
import os
import socket
import stat
from pathlib import Path

JOURNAL = "/run/systemd/journal"


def others_can_read(descriptor: int) -> bool:
    """True for the system's journal, and for a file that is open to others, folders and all."""
    import psutil  # Slow to import.

    with contextlib.suppress(OSError, psutil.Error):
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISSOCK(mode):
            with socket.socket(fileno=os.dup(descriptor)) as stream:
                return str(stream.getpeername()).startswith(JOURNAL)
        if stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH):
            paths = [file.path for file in psutil.Process().open_files() if file.fd == descriptor]
            folders = (folder for path in paths for folder in Path(path).parents)
            return all(each.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for each in folders)
    return False
