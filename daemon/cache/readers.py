"""Worker threads that fill slots, the most urgent read first. They touch no shared state."""

import heapq
import itertools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from deltafin.daemon.protocol import Urgency
from deltafin.tiers.errors import DeltafinError, SlotHeld, SlotTooSmall
from deltafin.tiers.sources.source import Loaded
from deltafin.tiers.system.machine import raise_thread_priority

log = logging.getLogger(__name__)

GUESS = len(Urgency)
"""The urgency of a read that nobody has asked for."""

Outcome = Loaded | str | Future[Any] | None
"""What was read; a failure's sentence; a hung read that holds the slot until it is done; or None
if the slot is too small."""


@dataclass(eq=False)
class Read:
    load: Callable[[bool], Loaded]
    """Told whether it is still a guess."""
    done: Callable[[Outcome], None]
    """Called on the worker's thread."""
    urgency: int | None = None
    _claim: threading.Lock = field(default_factory=threading.Lock)

    def take(self) -> bool:
        """True for the first who asks: a worker that will run it, or whoever cancels it."""
        return self._claim.acquire(blocking=False)


class ReadQueue:
    """Each model has one for its drive and one for its remote, so none waits for a slow other."""

    def __init__(self, name: str) -> None:
        # A PriorityQueue does its waiting in Python, which took a tenth of the daemon's time.
        self._heap: list[tuple[int, int, Read | None]] = []
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._order = itertools.count()
        self._name = name
        self._workers = 0

    def resize(self, workers: int) -> None:
        for _ in range(self._workers, workers):
            # A read can hang for ever, and must not keep the daemon from stopping.
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        for _ in range(workers, self._workers):
            self._put(-1, None)
        self._workers = workers

    def submit(self, read: Read, urgency: int) -> None:
        """Queues a read, or queues it again further forward."""
        if read.urgency is None or urgency < read.urgency:
            read.urgency = urgency
            self._put(urgency, read)

    def close(self) -> None:
        self.resize(0)

    def _put(self, urgency: int, read: Read | None) -> None:
        with self._lock:
            heapq.heappush(self._heap, (urgency, next(self._order), read))
        self._tokens.put(None)

    def _next(self) -> Read | None:
        self._tokens.get()
        with self._lock:
            return heapq.heappop(self._heap)[2]

    def _work(self) -> None:
        raise_thread_priority()
        while read := self._next():
            self._run(read)
            del read  # It holds a view, which would keep a retired segment mapped.

    def _run(self, read: Read) -> None:
        if not read.take():
            return
        result: Outcome
        try:
            result = read.load(read.urgency == GUESS)
        except SlotHeld as error:
            log.warning("%s", error)
            result = error.read
        except SlotTooSmall:
            result = None
        except DeltafinError as error:
            log.warning("%s", error)
            result = str(error)
        except Exception as error:
            log.exception("A read failed")
            result = f"A read failed in the daemon ({error!r}): see its log."
        read.done(result)
