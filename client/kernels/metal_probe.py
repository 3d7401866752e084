"""Finds out whether Metal can compute on the daemon's memory without a copy.

Nobody documents that it can, and a failure may be a crash, so a child process tries it.
"""

import contextlib
import enum
import secrets
import subprocess
import sys
import threading
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.tiers.catalog.payload import SLOT_MULTIPLE
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import shared_memory

SLOT = 4 * SLOT_MULTIPLE
TIMEOUT_S = 30.0
PROBE = (sys.executable, "-P", "-m", __name__)


class Adoption(enum.StrEnum):
    READ_ONLY = "read-only"
    WRITABLE = "writable"
    NONE = "none"


def adopt(slot: Array) -> mx.array | None:
    try:
        return mx.asarray(slot, copy=False)
    except (ValueError, RuntimeError):
        return None


def probe_adoption(command: Sequence[str] = PROBE) -> Adoption:
    for mode in (Adoption.READ_ONLY, Adoption.WRITABLE):
        with contextlib.suppress(OSError, BudgetError):
            if _sees_rewrites(command, mode):
                return mode
    return Adoption.NONE


def _sees_rewrites(command: Sequence[str], mode: Adoption) -> bool:
    """Plays the daemon: writes a slot, has the child compute, and does both again."""
    name = f"/deltafin-probe-{secrets.token_hex(4)}"
    with (
        contextlib.closing(shared_memory.Segment(name, 2 * SLOT)) as segment,
        subprocess.Popen(
            [*command, segment.address, name, mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        ) as child,
    ):
        assert child.stdin and child.stdout
        timer = threading.Timer(TIMEOUT_S, child.kill)
        timer.start()
        try:
            for value in (3, 5):
                np.frombuffer(segment.view, np.float32)[SLOT // 4 :] = value
                child.stdin.write(b"\n")
                if child.stdout.readline() != f"{value * (SLOT // 4 - 2)}\n".encode():
                    return False
            return True
        finally:
            timer.cancel()
            child.kill()


def compute_when_asked(address: str, name: str, mode: str) -> None:
    """Plays the client: wraps the second slot once, and slices it as the back end does."""
    shared = shared_memory.attach(address, name, 2 * SLOT, writable=mode == Adoption.WRITABLE)
    slot = np.frombuffer(shared, np.uint8)[SLOT:]
    slot.flags.writeable = False
    if (wrapped := adopt(slot)) is not None:
        for _ in sys.stdin:
            print(int(wrapped[8:].view(mx.float32).sum()), flush=True)


if __name__ == "__main__":
    compute_when_asked(*sys.argv[1:])
