"""The installed commands start here, where Ctrl-C during the first imports prints no traceback."""

import gc
import importlib
import os
import signal
import sys
from types import ModuleType


def deltafin() -> None:
    _start("deltafin.cli.deltafin", with_models=True)


def deltafind() -> None:
    _start("deltafin.cli.deltafind", with_models=False)


def _start(module: str, with_models: bool) -> None:
    arguments = sys.argv[1:]
    if arguments in (["status"], ["status", "--json"]):
        _show_status("--json" in arguments, with_models)
    else:
        _imported(module).main()


def _show_status(as_json: bool, with_models: bool) -> None:
    """Scripts poll this, and typer's parser takes longer to load than the whole look."""
    gc.disable()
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
