"""Warms the streaming installs while the machine is idle and on mains power, if that is wished."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Open
from deltafin.daemon.protocol.jobs import Warm
from deltafin.daemon.settings import hub_token
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES
from deltafin.warmer.idleness import QUIET_S, Activity, IdleSetting, Sensors, read_idle_setting
from deltafin.warmer.warm_plan import make_plan

log = logging.getLogger(__name__)

LOOK_S = 5.0
AGAIN_S = 1800.0
"""After a model's warming has ended or failed."""


class IdleWarmer:
    def __init__(
        self,
        home: Home,
        opener: Opener,
        jobs: JobRunner,
        post: Callable[[Callable[[], None]], None],
        unasked_s: Callable[[], float],
        read_activity: Callable[[], Activity] | None = None,
    ) -> None:
        """`post` runs a function on the thread that owns `jobs`."""
        self._home, self._opener, self._jobs = home, opener, jobs
        self._post, self._unasked_s = post, unasked_s
        self._read_activity = read_activity or Sensors().read
        self._due: dict[str, float] = {}
        self._running: tuple[str, JobContext] | None = None
        self._warning = ""
        self._is_stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="idle warming", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._interrupt()

    def look(self) -> None:
        if self._running and self._running[1].cancelled.is_set():
            self._running = None
        setting = read_idle_setting(self._home)
        if not (setting.is_on and self._read_activity().is_idle and self._unasked_s() >= QUIET_S):
            self._interrupt()
            return
        for manifest in Registry(self._home.models).manifests():
            is_due = time.monotonic() >= self._due.get(manifest.name, 0)
            if manifest.revision and is_due and not self._running:
                self._begin(manifest.name, setting)

    def _begin(self, name: str, setting: IdleSetting) -> None:
        self._due[name] = time.monotonic() + AGAIN_S
        if not (units := make_plan(self._home, name).units):
            return
        path = setting.mirror_path if name == ALIASES["kimi-k3"] else None
        request = Warm(Open(name, setting.endpoint, hub_token(), path), units)
        job = JobContext(self._home, self._opener, request.open.hub, lambda _: None, lambda _: None)
        job.is_background, job.unasked_s = True, self._unasked_s
        self._running = name, job
        self._post(partial(self._start, job, request))

    def _start(self, job: JobContext, request: Warm) -> None:
        try:
            self._jobs.start(job, request)
        except DeltafinError:  # A user's command is at work on the model.
            job.cancelled.set()

    def _interrupt(self) -> None:
        running, self._running = self._running, None
        if running:
            running[1].cancelled.set()
            self._due.pop(running[0], None)

    def _run(self) -> None:
        while not self._is_stopped.wait(LOOK_S):
            try:
                self.look()
            except Exception as error:
                self._interrupt()
                if str(error) != self._warning:
                    self._warning, is_bug = str(error), not isinstance(error, DeltafinError)
                    log.warning("Idle warming waits: %s", error, exc_info=is_bug)
