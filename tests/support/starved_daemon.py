"""A real daemon on a make-believe machine, whose free memory is a number in a file.

Arguments: that file, and the seconds after which an idle daemon gives its memory back.
"""

import sys
from pathlib import Path

from deltafin.daemon.loop import DaemonOptions
from deltafin.daemon.process import run_daemon
from deltafin.daemon.settings import find_home
from deltafin.tiers.system.machine import MemoryReading

TOTAL = 16_000_000_000

if __name__ == "__main__":
    free = Path(sys.argv[1])
    options = DaemonOptions(
        rest_after_s=float(sys.argv[2]),
        read_memory=lambda: MemoryReading(TOTAL, int(free.read_text())),
    )
    run_daemon(find_home(), options)
