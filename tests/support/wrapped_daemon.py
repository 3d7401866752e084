"""Runs a real daemon whose reads go through a test's own function."""

import sys
from pathlib import Path

from deltafin.daemon.loop import DaemonOptions
from deltafin.daemon.models import opener
from deltafin.daemon.process import run_daemon
from deltafin.daemon.settings import find_home


def run_wrapped(wrap) -> None:
    """The arguments are the cache's size, and a path. `wrap` gets a source's `load` and that."""
    opened = opener.Opener.open

    def open_wrapped(*args):
        model = opened(*args)
        model.source.load = wrap(model.source.load, Path(sys.argv[2]))
        model.source.direct = lambda *_: None
        return model

    opener.Opener.open = open_wrapped
    run_daemon(find_home(), DaemonOptions(memory=int(sys.argv[1])))
