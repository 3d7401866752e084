"""What a job sees of the daemon, from its own thread."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from deltafin.daemon.opening import Model, Opener
from deltafin.daemon.protocol import Opening, Progress, Reply
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.names import Hub

REPORT_EVERY_S = 0.2


class Cancelled(DaemonError):
    """The client that asked for the job is gone."""


@dataclass
class Job:
    home: Home
    opener: Opener
    hub: Hub
    tell: Callable[[Reply], None]
    drop_cached: Callable[[Model], None]
    """Takes a model's units out of memory."""
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled("The job was cancelled.")

    def pause(self, seconds: float) -> None:
        self.cancelled.wait(seconds)
        self.check()

    def on_header(self, done: int, total: int) -> None:
        self.check()
        self.tell(Opening(done, total))

    def counter(self, label: str, total: int) -> Callable[[int], None]:
        """A function that adds bytes to a progress report, from any thread."""
        lock, done, due = threading.Lock(), 0, 0.0

        def add(size: int) -> None:
            nonlocal done, due
            self.check()
            with lock:
                done += size
                if done >= total or time.monotonic() >= due:
                    due = time.monotonic() + REPORT_EVERY_S
                    self.tell(Progress(label, done, total))

        return add
