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
    """Each model has one for its drive and one for its remote, so none waits for a slow other."""

    def __init__(self, name: str, workers: int) -> None:
        self._queue: queue.PriorityQueue[tuple[int, int, Read | None]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._workers = workers
        for number in range(workers):
            # A read can hang for ever, and must not keep the daemon from stopping.
            threading.Thread(target=self._work, name=f"{name}-{number}", daemon=True).start()

    def submit(self, read: Read, urgency: Urgency) -> None:
        """Queues a read, or queues it again further forward."""
        if read.urgency is None or urgency < read.urgency:
            read.urgency = urgency
            self._queue.put((urgency, next(self._order), read))

    def close(self) -> None:
        for _ in range(self._workers):
            self._queue.put((len(Urgency), next(self._order), None))

    def _work(self) -> None:
        while read := self._queue.get()[2]:
            self._run(read)
            del read  # It holds a view, which would keep a retired segment mapped.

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
