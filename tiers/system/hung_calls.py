"""Calls on a drive that may hang. They run on other threads, so that the caller can give up."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.system.machine import raise_thread_priority

HANG_S = 10.0
"""A disk that has spun down takes nearly this long."""
_STEPS = 20  # Counted in steps, so that time for which the process was stopped does not count.

Result = TypeVar("Result")

_calls: "queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]" = queue.SimpleQueue()
_idle = threading.Semaphore(0)


def start(action: Callable[[], Result]) -> "Future[Result]":
    """Never waits for a thread. An executor would, and would also join hung ones at exit."""
    future: Future[Result] = Future()
    _calls.put((future, action))
    if not _idle.acquire(blocking=False):
        threading.Thread(target=_work, name="deltafin-guard", daemon=True).start()
    return future


def _work() -> None:
    raise_thread_priority()
    while True:
        future, action = _calls.get()
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)
        del future, action  # They hold a view, which would keep a retired segment mapped.
        _idle.release()


class HungCallGuard:
    """One drive's calls. The drive counts as hung until every call that was given up returns."""

    def __init__(self, name: str, patience_s: float | None = None) -> None:
        self.complaint = f"{name} does not answer: check its cable and power."
        self.patience_s = patience_s or HANG_S
        self._abandoned: set[Future[Any]] = set()

    @property
    def is_hung(self) -> bool:
        return bool(self._abandoned)

    def call(self, action: Callable[[], Result]) -> Result:
        """Raises SlotHeld if the call does not return."""
        if self.is_hung:
            raise self._held(start(lambda: None))
        return self.result(start(action))

    def each(self, items: Iterator[Result]) -> Iterator[Result]:
        """For a long listing, which is slow but alive as long as it yields."""
        while some := self.call(lambda: list(itertools.islice(items, 256))):
            yield from some

    def result(self, future: "Future[Result]", among: Sequence["Future[Any]"] = ()) -> Result:
        """`among` are all the calls that write to the same slot."""
        for _ in range(_STEPS):
            if wait([future], self.patience_s / _STEPS).done:
                return future.result()
            if self.is_hung:
                break
        self.give_up(future)
        raise self._held(start(lambda: wait([future, *among])))

    def give_up(self, call: "Future[Any]") -> None:
        self._abandoned.add(call)
        call.add_done_callback(self._abandoned.discard)

    def _held(self, read: "Future[Any]") -> SlotHeld:
        return SlotHeld(self.complaint, read)
