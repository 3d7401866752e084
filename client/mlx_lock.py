"""Lets several models, each on a thread of its own, take turns at MLX.

Streams belong to a thread, but the default device and whether to compile belong to the process.
Two threads that computed at once would change them under each other, and with them the last bits.
On a thread that has joined no lock, the functions here do nothing.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass


class MlxLock:
    """First come, first served, or a thread that gives way would at once take it back."""

    def __init__(self) -> None:
        import mlx.core as mx  # Not at the top, since `deltafin status` must start without it.

        self._mx, self._usual_device = mx, mx.default_device()
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        """Of threads. The first holds it."""

    @property
    def is_wanted(self) -> bool:
        return len(self._queue) > 1

    def join(self, on_turn: Callable[[], None]) -> None:
        """For this thread, which then calls `on_turn` whenever it has got the lock."""
        _thread.member = _Member(self, on_turn)

    def acquire(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._queue.append(thread)
            self._changed.wait_for(lambda: self._queue[0] == thread)

    def release(self) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        device = self._mx.default_device()
        self._mx.set_default_device(self._usual_device)
        self.release()
        try:
            yield
        finally:
            self.acquire()
            self._mx.set_default_device(device)


@dataclass
class _Member:
    lock: MlxLock
    on_turn: Callable[[], None]
    holds: bool = False


class _Thread(threading.local):
    member: _Member | None = None


_thread = _Thread()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """The block may use MLX."""
    if not (member := _thread.member) or member.holds:
        yield
        return
    member.lock.acquire()
    member.holds = True
    try:
        member.on_turn()
        yield
    finally:
        member.holds = False
        member.lock.release()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Within `computing`, others compute during this block."""
    if not (member := _thread.member) or not member.holds:
        yield
        return
    try:
        with member.lock.released():
            yield
    finally:
        member.on_turn()


def give_way() -> None:
    """Within `computing`, each thread that waits has its turn now."""
    if (member := _thread.member) and member.lock.is_wanted:
        with waiting():
            pass
