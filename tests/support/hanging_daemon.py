"""A real daemon, one of whose reads hangs and then scribbles on its slot, as a failing drive can.

Arguments: the cache's size, and a folder. The next read after `hang` appears there takes that
file away, and hangs until `return` appears.
"""

import time
from concurrent.futures import ThreadPoolExecutor

from deltafin.tiers.errors import SlotHeld
from support.wrapped_daemon import run_wrapped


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
    run_wrapped(_hanging)
