"""Runs a real daemon whose reads go through a test's own function."""

import sys
from pathlib import Path

from deltafin.daemon import opening
from deltafin.daemon.process import run_daemon
from deltafin.daemon.server import Options
from deltafin.daemon.settings import find_home


def run_wrapped(wrap) -> None:
    """The arguments are the cache's size, and a path. `wrap` gets a source's `load` and that."""
    opened = opening.Opener.open

    def open_wrapped(*args):
        model = opened(*args)
        model.source.load = wrap(model.source.load, Path(sys.argv[2]))
        return model

    opening.Opener.open = open_wrapped
    run_daemon(find_home(), Options(memory=int(sys.argv[1])))
