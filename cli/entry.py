"""The installed commands start here, where Ctrl-C during the first imports prints no traceback."""

import importlib
import signal


def deltafin() -> None:
    _start("deltafin.cli.deltafin")


def deltafind() -> None:
    _start("deltafin.cli.deltafind")


def _start(module: str) -> None:
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = importlib.import_module(module)
    signal.signal(signal.SIGINT, before)
    command.main()
