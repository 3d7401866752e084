"""Runs a `deltafin` command in the background, with a private log of bounded size."""

import contextlib
import faulthandler
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from deltafin.daemon.settings import environment_with
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import open_private

# -P keeps the working folder out of the import path.
DELTAFIN = (sys.executable, "-P", "-m", "deltafin.cli.deltafin")
LOG_BYTES = 5_000_000
ROTATE_EVERY_S = 2.0


def start_in_background(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Every user can read `arguments`, so secrets go in `environment`.

    The log is rotated only here, unless the command calls `keep_rotating`.
    """
    rotate(log)
    with open(log, "ab", opener=open_private) as output:
        return subprocess.Popen(
            [*DELTAFIN, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=pass_fds,
            start_new_session=True,  # Out of reach of this terminal's Ctrl-C and hang-up.
        )


def flags_as_environment(home: Home, flags: Mapping[str, object]) -> dict[str, str]:
    """This environment, with the flags that were given, which are named as `Settings`' fields."""
    values = {name: str(v) for name, v in flags.items() if v is not None and v is not False}
    if "trace_path" in values:  # The flag turns traces on, and the variable does not.
        values.setdefault("trace", "on")
    return environment_with(home, values)


def take_log(log: Path) -> None:
    """Makes it this process's output, with any crash that Python cannot catch."""
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(log, "ab", opener=open_private) as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    faulthandler.enable(2)
    keep_rotating(log)


def rotate(log: Path) -> None:
    """By copying and truncating, so that whoever appends to it need not open it again."""
    with contextlib.suppress(OSError):
        if log.stat().st_size > LOG_BYTES:
            try:
                with log.open("rb") as full, open(f"{log}.1", "wb", opener=open_private) as older:
                    shutil.copyfileobj(full, older)
            finally:
                os.truncate(log, 0)


def keep_rotating(log: Path) -> None:
    """For a command that may run for months."""

    def watch() -> None:
        while True:
            time.sleep(ROTATE_EVERY_S)
            rotate(log)

    threading.Thread(target=watch, name="deltafin-log", daemon=True).start()
