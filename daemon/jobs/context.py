"""What a job sees of the daemon, from its own thread."""

import itertools
import math
import mmap
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Opening, Progress, Reply
from deltafin.daemon.protocol.jobs import Described, Proceed
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.remote.retries import Unreachable

MOST_NAMED = 20
"""Of the problems that a job found."""
MOST_WORKERS = 4
"""Of a job that converts units. Each holds a few of them outside the cache."""
REPORT_EVERY_S = 0.2
YIELD_S = 0.1
CHAT_LINGERS_S = 2.0
OUTAGE_PAUSE_S = 15.0
OUTAGE_TRIES = 1500  # More than six hours.

Item = TypeVar("Item")


class Cancelled(DaemonError):
    """The client that asked for the job is gone."""


@dataclass
class JobContext:
    home: Home
    opener: Opener
    hub: Hub
    tell: Callable[[Reply], None]
    drop_cached: Callable[[OpenModel], None]
    """Takes a model's units out of memory."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    is_background: bool = False
    """Nobody asked for it, so any command that needs its model cancels it."""
    unasked_s: Callable[[], float] = lambda: math.inf
    """How long ago a client last wanted or used a unit."""
    progress: tuple[str, int, int] = "", 0, 0
    has_downloaded: bool = False
    is_patient: bool = True
    void: Callable[[str, str], None] = lambda name, why: None
    """Stops a model's clients, which have computed with something that was wrong."""
    may_proceed: threading.Event = field(default_factory=threading.Event)
    client_growth: int | None = None
    """As the client gave it with `Proceed`."""
    is_yielding: bool = False
    """It holds still at each check while anyone uses a model."""
    _buffers: threading.local = field(default_factory=threading.local)

    def check(self) -> None:
        while self.is_yielding and self.unasked_s() < CHAT_LINGERS_S:
            if self.cancelled.wait(YIELD_S):
                break
        if self.cancelled.is_set():
            raise Cancelled("The job was cancelled.")

    def ask_first(self, model: OpenModel) -> None:
        """Returns once the client has found that it can run the model. Else it hangs up."""
        self.may_proceed.clear()
        with self.opener.described(model) as folder:
            self.tell(Described(model.manifest.name, str(folder)))
            while not self.may_proceed.wait(YIELD_S):
                self.check()

    def proceed(self, answer: Proceed) -> None:
        """Ends `ask_first`, from the daemon's loop."""
        self.client_growth = answer.growth
        self.may_proceed.set()

    def pause(self, seconds: float) -> None:
        self.cancelled.wait(seconds)
        self.check()

    def patiently(self, fetch: Callable[[], Item]) -> Item:
        """Once its download is under way, a job outlasts a laptop's sleep or a router's restart."""
        for _ in range(OUTAGE_TRIES):
            try:
                return fetch()
            except Unreachable:
                if not (self.has_downloaded and self.is_patient) or self.is_background:
                    raise
                self.tell(Progress("Waiting for the network", *self.progress[1:]))
                self.pause(OUTAGE_PAUSE_S)
        return fetch()

    def on_header(self, done: int, total: int) -> None:
        self.check()
        self.tell(Opening(done, total))

    def buffer(self, size: int) -> memoryview:
        """This thread's own, page-aligned, and good until its next call."""
        if len(getattr(self._buffers, "view", b"")) < size:
            self._buffers.view = memoryview(mmap.mmap(-1, size))
        return memoryview(self._buffers.view)

    def each(self, items: Iterable[Item], action: Callable[[Item], None], workers: int) -> None:
        """In parallel. The first failure stops what has not begun, and is raised."""
        remaining, lock, errors = iter(items), threading.Lock(), list[BaseException]()

        def work() -> None:
            try:
                while not errors:
                    self.check()
                    with lock:
                        taken = list(itertools.islice(remaining, 1))
                    if not taken:
                        return
                    action(taken[0])
            except BaseException as error:
                errors.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(workers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    def counter(
        self, label: str, total: int, is_shown: threading.Event | None = None
    ) -> Callable[[int], None]:
        """A function that adds bytes to a progress report, from any thread."""
        lock, done, due = threading.Lock(), 0, 0.0

        def add(size: int) -> None:
            nonlocal done, due
            self.check()
            with lock:
                done += size
                if is_shown and not is_shown.is_set():
                    return
                self.progress = label, done, total
                if done >= total or time.monotonic() >= due:
                    due = time.monotonic() + REPORT_EVERY_S
                    self.tell(Progress(label, done, total))

        return add
