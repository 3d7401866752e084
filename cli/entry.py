"""The installed commands start here, where Ctrl-C during the first imports prints no traceback."""

import importlib
import signal
import sys
from types import ModuleType


def deltafin() -> None:
    _start("deltafin.cli.deltafin", with_models=True)


def deltafind() -> None:
    _start("deltafin.cli.deltafind", with_models=False)


def _start(module: str, with_models: bool) -> None:
    arguments = sys.argv[1:]
    if arguments not in (["status"], ["status", "--json"]):
        _imported(module).main()
        return
    # Scripts and prompts poll this, and typer's parser takes longer to load than the whole look.
    show = _imported("deltafin.cli.status").show_status
    _imported("deltafin.cli.output").explaining(lambda: show("--json" in arguments, with_models))


def _imported(module: str) -> ModuleType:
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    imported = importlib.import_module(module)
    signal.signal(signal.SIGINT, before)
    return imported
