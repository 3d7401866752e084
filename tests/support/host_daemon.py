"""`deltafind` for a `Host`, whose signals shorten its limits. It imports nothing of the client."""

import math
import signal

from deltafin.cli.entry import deltafind
from deltafin.daemon.hosting import server

if __name__ == "__main__":
    server.STALL_S = math.inf
    signal.signal(signal.SIGUSR1, lambda *_: setattr(server, "STALL_S", 0.2))
    signal.signal(signal.SIGUSR2, lambda *_: setattr(server, "LOAN_S", 0))
    deltafind()
