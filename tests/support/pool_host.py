"""`deltafin` as a host of a pool that may have faults.

`python -m support.pool_host FAULT[,FAULT] ARGUMENTS...`, where `trace` runs `pool_tracer`.
"""

import os
import signal
import sys
import time
from pathlib import Path

from deltafin.client.mlx_lm_import import import_only_its_models

import_only_its_models()  # As the command does, before anything imports mlx-lm.

# ruff: noqa: E402
from deltafin.cli import deltafin
from deltafin.client import awake, load
from deltafin.client.pooling import handshake, pool, watchdog
from deltafin.client.pooling.host_part import HostPart
from deltafin.client.pooling.ring import Ring
from deltafin.tiers.errors import PoolError, StoreError
from support import pool_tracer

LIMIT_S = 3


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


def use_gpu(has_memory):
    """A stand-in that reads its slots late, like CUDA if it has memory and else like Metal."""
    import mlx.core as mx
    import pytest

    from deltafin.client.kernels import choice
    from deltafin.client.kernels.gpu_queue import GpuQueue
    from deltafin.client.kernels.mlx_backend import MlxBackend
    from support.gpus import lazy_product, lazy_upload, read_late

    read_late(pytest.MonkeyPatch())
    pending, card = GpuQueue(1 << 20), choice.Card(8 << 30, lazy_upload) if has_memory else None
    adopt = None if has_memory else mx.array
    backend = MlxBackend(mx.Device(mx.cpu), "on a stand-in", adopt, lazy_product(None), pending)
    choice._gpu = lambda observer: choice.Choice(backend, "", pending=pending, card=card)
    mx.cuda.is_available, mx.enable_compile = lambda: True, lambda: None


def fail_often(error, first):
    for number in range(first, first + 70, 11):
        at_call(HostPart, "compute", number, lambda: fail(error))


def note_holding_sleep_off():
    home = os.environ["DELTAFIN_HOME"]
    awake._holder = lambda: ["sh", "-c", 'echo >>"$0.awake"; exec cat', home]


def outlast_the_pool(model):
    """As a script that catches the error and goes on with something else."""
    pool.SAVING_S = 0.1
    try:
        load(model).complete("Hello").finish()
    except PoolError:
        print("caught", flush=True)
        time.sleep(3600)


FAULTS = {
    "none": lambda: None,
    "slow": lambda: at_call(HostPart, "compute", 5, lambda: time.sleep(2 * LIMIT_S)),
    "unreadable": lambda: at_call(
        HostPart, "compute", 5, lambda: fail(StoreError("A drive fails."))
    ),
    "bug": lambda: at_call(HostPart, "compute", 5, lambda: fail(KeyError("a bug"))),
    "stops": lambda: at_call(HostPart, "compute", 5, lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "stops-within": lambda: send_half(signal.SIGSTOP),
    "dies-within": lambda: send_half(signal.SIGKILL),
    "often-unreadable": lambda: fail_often(StoreError("A drive fails."), 3),
    "often-interrupted": lambda: fail_often(KeyboardInterrupt(), 8),
    "cuda": lambda: use_gpu(has_memory=True),
    "metal": lambda: use_gpu(has_memory=False),
    "drowsy": note_holding_sleep_off,
    "newer": lambda: setattr(handshake, "RELEASE", "99.0"),
    "impatient": lambda: setattr(handshake, "PATIENCE_S", 0.5),
}

if __name__ == "__main__":
    for fault in sys.argv.pop(1).split(","):
        FAULTS[fault]()
    if sys.argv[1] == "trace":
        pool_tracer.main(Path(sys.argv[2]))
    elif sys.argv[1] == "outlast":
        outlast_the_pool(sys.argv[2])
    else:
        watchdog.TICK_S = LIMIT_S / watchdog.SILENT_TICKS
        deltafin.main()
