"""`deltafin` as a host that gives up on silence after three seconds, and may have a fault.

`python -m support.pool_host FAULT ARGUMENTS...`
"""

import os
import signal
import sys
import time

from deltafin.cli import deltafin
from deltafin.client.pooling import meeting, watchdog
from deltafin.client.pooling.own import Own
from deltafin.client.pooling.ring import Ring
from deltafin.tiers.errors import StoreError

watchdog.TICK_S = 0.15
LIMIT_S = watchdog.TICK_S * watchdog.SILENT_TICKS


def at_call(owner, name, number, action):
    original, calls = getattr(owner, name), iter(range(1, 1 << 30))

    def call(*arguments):
        if next(calls) == number:
            action()
        return original(*arguments)

    setattr(owner, name, call)


def fail(error):
    raise error


def send_half(signal_number):
    """The neighbour is then inside MLX, waiting for the rest."""
    from deltafin.client.pooling import links

    links.BUFFERED = 0
    at_call(Ring, "send", 20, lambda: os.kill(os.getpid(), signal_number))


FAULTS = {
    "none": lambda: None,
    "slow": lambda: at_call(Own, "compute", 5, lambda: time.sleep(2 * LIMIT_S)),
    "unreadable": lambda: at_call(Own, "compute", 5, lambda: fail(StoreError("A drive fails."))),
    "bug": lambda: at_call(Own, "compute", 5, lambda: fail(KeyError("a bug"))),
    "stops": lambda: at_call(Own, "compute", 5, lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "stops-within": lambda: send_half(signal.SIGSTOP),
    "dies-within": lambda: send_half(signal.SIGKILL),
    "newer": lambda: setattr(meeting, "RELEASE", "99.0"),
    "impatient": lambda: setattr(meeting, "PATIENCE_S", 0.5),
}

if __name__ == "__main__":
    FAULTS[sys.argv.pop(1)]()
    deltafin.main()
