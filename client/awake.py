"""Holds off idle sleep while long work runs."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator


def _holder() -> list[str]:
    """A command that holds sleep off, and ends by itself if this process dies."""
    if sys.platform == "darwin":
        return ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
    inhibit = shutil.which("systemd-inhibit")
    return [inhibit, "--what=idle", "--who=Deltafin", "--why=At work", "cat"] if inhibit else []


@contextlib.contextmanager
def awake() -> Iterator[None]:
    child = None
    if command := _holder():
        with contextlib.suppress(OSError):  # The work matters more than this.
            quiet = subprocess.DEVNULL
            # In a session of its own, since an answer outlives its terminal.
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
    try:
        yield
    finally:
        if child:
            with child:
                child.kill()
