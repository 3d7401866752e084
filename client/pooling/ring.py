"""Moves arrays between neighbours on `mlx.distributed`.

MLX's ring spins while it waits, has no time limit and hears no signal. So a transfer begins only
when both ends are known to be ready, and `sever` ends one whose other end is gone.
"""

import contextlib
import signal
import socket
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
import psutil

from deltafin.client.arrays import Array
from deltafin.client.pooling.rank import HostRank


class Ring:
    """Every method raises RuntimeError if a neighbour is lost."""

    def __init__(self, place: HostRank, patience_s: float) -> None:
        with _interrupted_after(patience_s):
            self._group = mx.distributed.init(strict=True, backend="ring")
        ports = {address.rpartition(":")[2] for own in place.addresses for address in own}
        self._sockets = [
            socket.fromfd(each.fd, each.family, each.type)
            for each in psutil.Process().net_connections("tcp")
            if each.raddr and ports & {str(each.laddr.port), str(each.raddr.port)}
        ]

    def gather(self, data: bytes) -> list[bytes]:
        """What each host gives. All must give as many bytes."""
        own = mx.array(np.frombuffer(data, np.uint8)[None])
        every = mx.distributed.all_gather(own, group=self._group, stream=mx.cpu)
        mx.eval(every)
        return [row.tobytes() for row in np.asarray(every)]

    def send(self, values: Array, host: int) -> None:
        floats = mx.array(values, mx.float32)  # The receiver knows only their count.
        mx.eval(mx.distributed.send(floats, host - 1, group=self._group, stream=mx.cpu))

    def receive(self, shape: tuple[int, ...], host: int) -> Array:
        values = mx.distributed.recv(shape, mx.float32, host - 1, group=self._group, stream=mx.cpu)
        mx.eval(values)
        return np.asarray(values)

    def sever(self) -> None:
        """From any thread. The ring must not be used afterwards."""
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """MLX waits for its neighbour in `accept` with the GIL held, which only a signal ends."""
    before = signal.signal(signal.SIGALRM, lambda *_: None)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)
