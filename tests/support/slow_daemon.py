"""A real daemon whose drive reads one unit at a time, and slowly.

Arguments: the cache's size, and a file that holds the seconds that a read takes.
"""

import sys
import threading
import time
from pathlib import Path

from deltafin.daemon import opening
from deltafin.daemon.process import run_daemon
from deltafin.daemon.server import Options
from deltafin.daemon.settings import find_home


def _slowed(load, delay):
    drive = threading.Lock()

    def slow_load(*args, **options):
        with drive:
            time.sleep(float(delay.read_text()))
        return load(*args, **options)

    return slow_load


if __name__ == "__main__":
    opened = opening.Opener.open

    def open_slowed(*args):
        model = opened(*args)
        model.source.load = _slowed(model.source.load, Path(sys.argv[2]))
        return model

    opening.Opener.open = open_slowed
    run_daemon(find_home(), Options(memory=int(sys.argv[1])))
