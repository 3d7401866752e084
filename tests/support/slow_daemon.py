"""A real daemon whose drive reads one unit at a time, and slowly.

Arguments: the cache's size, and a file that holds the seconds that a read takes.
"""

import threading
import time

from support.wrapped_daemon import run_wrapped


def _slowed(load, delay):
    drive = threading.Lock()

    def slow_load(*args, **options):
        with drive:
            time.sleep(float(delay.read_text()))
        return load(*args, **options)

    return slow_load


if __name__ == "__main__":
    run_wrapped(_slowed)
