"""The installed commands start here, where Ctrl-C during the first imports prints no traceback."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType


def deltafin() -> None:
    _start("deltafin.cli.deltafin", is_daemon=False)


def deltafind() -> None:
    _start("deltafin.cli.deltafind", is_daemon=True)


def _start(module: str, is_daemon: bool) -> None:
    gc.disable()  # What is imported stays, so a collection meanwhile would be in vain.
    match sys.argv[1:]:
        case ["status"] | ["status", "--json"] as arguments:
            _show_status("--json" in arguments, with_models=not is_daemon)
        case ["start", "--quiet", "--memory", memory] if is_daemon:
            _run_daemon(memory, None)
        case ["start", "--quiet", "--memory", memory, "--exit-after", seconds] if (
            is_daemon and seconds.isdecimal()
        ):
            _run_daemon(memory, float(seconds))
        case _:
            _run(_imported(module).main)


def _run(program: Callable[[], object]) -> None:
    gc.freeze()
    gc.enable()
    program()


def _run_daemon(memory: str, exit_after: float | None) -> None:
    """As a client starts it. That client waits, so typer's parser is not loaded."""
    _imported("deltafin.daemon.process")
    start = _imported("deltafin.cli.actions.start").run_start
    work = partial(start, memory, listen=None, detach=False, quiet=True, exit_after=exit_after)
    _run(partial(_imported("deltafin.cli.shell.output").explaining, work))


def _show_status(as_json: bool, with_models: bool) -> None:
    """Scripts poll this, and typer's parser takes longer to load than the whole look."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or importing NumPy starts a thread for each core.
    show = _imported("deltafin.cli.actions.status").show_status
    _imported("deltafin.cli.shell.output").explaining(lambda: show(as_json, with_models))
    gc.freeze()  # Spares the collection at exit.


def _imported(module: str) -> ModuleType:
    before = signal.getsignal(signal.SIGINT)
    if before is not signal.SIG_IGN:  # As it is for a script's background job.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    imported = importlib.import_module(module)
    signal.signal(signal.SIGINT, before)
    return imported
