"""Prints results on standard output, and notes, warnings and errors on standard error."""

import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from deltafin.cli.shell.interrupts import INTERRUPTED
from deltafin.tiers.errors import DeltafinError


def explaining(command: Callable[[], object]) -> None:
    # Python gives None for a stream that the shell has closed.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except DeltafinError as error:
        say(f"error: {error}")
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)  # Its reader has all that it wanted.
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        say(f"error: {where}{error.strerror or error}.")
        # Else Python tries standard output again as it exits, and complains.
        os._exit(1)


def say(text: str) -> None:
    """Everything but results goes to standard error."""
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)
