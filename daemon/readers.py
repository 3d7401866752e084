"""Worker threads that fill slots, the most urgent read first. They touch no shared state."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from deltafin.daemon.protocol import Urgency
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.sources import Loaded

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Read:
    load: Callable[[], Loaded]
    done: Callable[[Loaded | str], None]
    """Called on the worker's thread, with the result or the failure's sentence."""
    urgency: Urgency | None = None
    _claim: threading.Lock = field(default_factory=threading.Lock)

    def take(self) -> bool:
        """True for the first who asks: a worker that will run it, or whoever cancels it."""
        return self._claim.acquire(blocking=False)


class Lane:
    """The drive and the remote each have one, so that a slow fetch never delays a local read."""

    def __init__(self, name: str, workers: int) -> None:
        self._queue: queue.PriorityQueue[tuple[Urgency, int, Read]] = queue.PriorityQueue()
        self._order = itertools.count()
        for number in range(workers):
            # A read can hang for ever, and must not keep the daemon from stopping.
            threading.Thread(target=self._work, name=f"{name}-{number}", daemon=True).start()

    def submit(self, read: Read, urgency: Urgency) -> None:
        """Queues a read, or queues it again further forward."""
        if read.urgency is None or urgency < read.urgency:
            read.urgency = urgency
            self._queue.put((urgency, next(self._order), read))

    def _work(self) -> None:
        while True:
            self._run(self._queue.get()[2])

    def _run(self, read: Read) -> None:
        if not read.take():
            return
        result: Loaded | str
        try:
            result = read.load()
        except DeltafinError as error:
            log.warning("%s", error)
            result = str(error)
        except Exception as error:
            log.exception("A read failed")
            result = f"A read failed in the daemon ({error!r}): see its log."
        read.done(result)
