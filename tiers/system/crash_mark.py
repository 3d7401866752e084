"""A file that outlives its process only if the whole machine stops, as in a kernel panic."""

import contextlib
import secrets
import subprocess
from pathlib import Path

import psutil

from deltafin.tiers.system.files import private_folder
from deltafin.tiers.system.records import Versioned, write_record

VERSION = 1
# Its input ends when the owner dies in any way, and a shutdown sends it SIGTERM.
_SWEEPER = 'trap \'rm -f -- "$0"; exit\' TERM HUP INT; read -r _; rm -f -- "$0"'


class CrashMark:
    def __init__(self, folder: Path) -> None:
        """Raises OSError or StoreError."""
        path = private_folder(folder) / f"{secrets.token_hex(4)}.json"
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEPER, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": "/bin:/usr/bin"},
            start_new_session=True,
        )
        try:
            write_record(path, Versioned(VERSION))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        # A line, since a forked child may hold the pipe open.
        self._sweeper.communicate(b"\n")


def has_crashed(folder: Path) -> bool:
    """Whether a mark there is from before the machine last started."""
    started = psutil.boot_time()
    for path in folder.glob("[0-9a-f]*.json"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < started:
                return True
    return False
