"""Prints results on standard output, and notes, warnings and errors on standard error."""

import atexit
import contextlib
import io
import json
import os
import select
import stat
import sys
from collections.abc import Callable
from typing import Any

from deltafin.cli.shell.interrupts import INTERRUPTED
from deltafin.tiers.errors import DeltafinError, explained

STALLED_S = 1.0
_AT_ONCE = 512  # What any pipe that has room takes without a wait.


class Log(io.FileIO):
    """Standard error. No work fails because its reader has gone or its disk is full."""

    may_stall = True
    """If not, what its reader does not take within a second is dropped too."""
    _is_stalled = False

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest and self._has_room():
                rest = rest[super().write(rest if self.may_stall else rest[:_AT_ONCE]) or 0 :]
        return len(data)

    def _has_room(self) -> bool:
        wait_s = None if self.may_stall else 0 if self._is_stalled else STALLED_S
        self._is_stalled = not select.select([], [self], [], wait_s)[1]
        return not self._is_stalled


class StandardOutput(io.FileIO):
    """Its failure names it."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


def explaining(command: Callable[[], object]) -> None:
    """Runs a program's whole work. It succeeds only if its results were written."""
    # Python gives None for a stream that the shell has closed.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        buffered = io.BufferedWriter(StandardOutput(1, "w", closefd=False))
        # By the line, so that results and notes keep their order in one file.
        sys.stdout = io.TextIOWrapper(buffered, sys.__stdout__.encoding, line_buffering=True)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        log = Log(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(log, sys.__stderr__.encoding, write_through=True)
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    try:
        try:
            command()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except DeltafinError as error:
        say(f"error: {error}")
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)  # Its reader has all that it wanted.
    except OSError as error:
        say(f"error: {explained(error)}")
        # Else Python tries standard output again as it exits, and complains.
        os._exit(1)


def without_teardown(program: Callable[[], object]) -> None:
    """Ends the process after its exit handlers, and before Python takes itself apart.

    That kills each thread that next asks for the GIL, and one inside MLX then aborts the process.
    """
    status = 1
    atexit.register(lambda: os._exit(status))
    try:
        program()
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise


def is_output_unseen() -> bool:
    """Whether standard output surely goes elsewhere than standard error, so the two cannot mix."""
    try:
        output, errors = (os.fstat(stream.fileno()) for stream in (sys.stdout, sys.stderr))
    except OSError:  # The shell has closed one.
        return False
    if os.path.samestat(output, errors) or sys.stdout.isatty():
        return False
    # A pipe may lead to the same terminal, as `| tee` does.
    is_pipe = stat.S_ISFIFO(output.st_mode) or stat.S_ISSOCK(output.st_mode)
    return not (is_pipe and sys.stderr.isatty())


def say(text: str) -> None:
    """Everything but results goes to standard error."""
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)
