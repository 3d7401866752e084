"""A real daemon, one of whose reads hangs and then scribbles on its slot, as a failing drive can.

Arguments: the cache's size, and a folder. The next read after `hang` appears there takes that
file away, and hangs until `return` appears.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deltafin.daemon import opening
from deltafin.daemon.process import run_daemon
from deltafin.daemon.server import Options
from deltafin.daemon.settings import find_home
from deltafin.tiers.errors import SlotHeld


def _scribble(slot, until):
    while not until.exists():
        slot[:] = bytes(len(slot))
        time.sleep(0.001)


def _hanging(load, signals):
    def hanging_load(unit, slot, *args, **options):
        try:
            (signals / "hang").unlink()
        except FileNotFoundError:
            return load(unit, slot, *args, **options)
        read = ThreadPoolExecutor().submit(_scribble, slot, signals / "return")
        raise SlotHeld("The drive hangs.", read)

    return hanging_load


if __name__ == "__main__":
    opened = opening.Opener.open

    def open_hanging(*args):
        model = opened(*args)
        model.source.load = _hanging(model.source.load, Path(sys.argv[2]))
        return model

    opening.Opener.open = open_hanging
    run_daemon(find_home(), Options(memory=int(sys.argv[1])))
