"""What the daemon does unasked: it relieves full drives, verifies, and warms if that is wished."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from deltafin.daemon.jobs.context import Cancelled, JobContext
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.jobs.surplus import SpareRoom
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.models.usability import unverified
from deltafin.daemon.protocol import Open
from deltafin.daemon.protocol.jobs import Verify, Warm
from deltafin.daemon.settings import hub_token
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES, is_repo
from deltafin.warmer.idleness import (
    QUIET_S,
    IdleSetting,
    MachineActivity,
    Sensors,
    read_idle_setting,
)
from deltafin.warmer.warm_plan import make_plan

log = logging.getLogger(__name__)

LOOK_S = 5.0
AGAIN_S = 1800.0
"""After a model's job has ended or failed."""
RELIEF_AGAIN_S = 300.0
"""Where no replicas were left to give way. Looking for them opens every model."""
VERIFY_AFTER_S = 60.0
"""Without any request. Sooner than warming, since tokens depend on it."""


class IdleJobs:
    def __init__(
        self,
        home: Home,
        opener: Opener,
        jobs: JobRunner,
        post: Callable[[Callable[[], None]], None],
        unasked_s: Callable[[], float],
        read_activity: Callable[[], MachineActivity] | None = None,
        void: Callable[[str, str], None] = lambda name, why: None,
    ) -> None:
        """`post` runs a function on the thread that owns `jobs`. `void` is as for any job."""
        self._home, self._opener, self._jobs = home, opener, jobs
        self._post, self._unasked_s, self._void = post, unasked_s, void
        self._read_activity = read_activity or Sensors().read
        self._due: dict[str, float] = {}
        self._used: dict[str, tuple[Open, float]] = {}
        """The models that were asked for, each with its user's hub, and when to verify it."""
        self._warming: tuple[str, JobContext] | None = None
        self._verifying: JobContext | None = None
        self._warning = ""
        self._relief_due: dict[str, float] = {}
        self._is_stopped = threading.Event()

    @property
    def is_verifying(self) -> bool:
        return bool((job := self._verifying) and not job.cancelled.is_set())

    def note_use(self, request: Open) -> None:
        if is_repo(request.model):
            self._used[request.model] = request.bare(), time.monotonic() + VERIFY_AFTER_S

    def start(self) -> None:
        threading.Thread(target=self._run, name="idle jobs", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._stop_warming()
        if self._verifying:
            self._verifying.cancelled.set()

    def look(self) -> None:
        self._relieve_drives()
        self._verify()
        if self._warming and self._warming[1].cancelled.is_set():
            self._warming = None
        setting = read_idle_setting(self._home)
        if not (setting.is_on and self._read_activity().is_idle and self._unasked_s() >= QUIET_S):
            self._stop_warming()
            return
        for manifest in Registry(self._home.models).manifests():
            is_due = time.monotonic() >= self._due.get(manifest.name, 0)
            if manifest.revision and is_due and not (self._warming or self.is_verifying):
                self._warm(manifest.name, setting)

    def _relieve_drives(self) -> None:
        """Replicas give way before a drive reaches its floor, whoever is filling it."""
        spare = SpareRoom(self._opener, self._check_stopped)
        for drive in self._opener.drives.all:
            is_low = drive.is_up and drive.space.room < drive.space.floor // 2
            is_due = time.monotonic() >= self._relief_due.get(drive.name, 0)
            if is_low and is_due and not spare.free_on(drive, drive.space.floor):
                self._relief_due[drive.name] = time.monotonic() + RELIEF_AGAIN_S

    def _check_stopped(self) -> None:
        if self._is_stopped.is_set():
            raise Cancelled("The daemon stops.")

    def _verify(self) -> None:
        if self._verifying and self.is_verifying:
            if not self._read_activity().is_on_mains:
                self._verifying.cancelled.set()
            return
        now = time.monotonic()
        due = [request for request, at in list(self._used.values()) if at <= now]
        if not due or self._unasked_s() < VERIFY_AFTER_S or self._jobs.describe():
            return
        request, model = due[0], None
        with contextlib.suppress(DeltafinError):  # It was only looked at, or is removed.
            model = self._opener.known(request.model)
        if not (model and unverified(model)):
            del self._used[request.model]
        elif self._read_activity().is_on_mains:
            self._used[request.model] = request, now + AGAIN_S
            self._verifying = self._begin(Verify(request, is_unasked=True))

    def _warm(self, name: str, setting: IdleSetting) -> None:
        self._due[name] = time.monotonic() + AGAIN_S
        if units := make_plan(self._home, name).units:
            path = setting.mirror_path if name == ALIASES["kimi-k3"] else None
            request = Warm(Open(name, setting.endpoint, hub_token(), path), units)
            self._warming = name, self._begin(request)

    def _begin(self, request: Warm | Verify) -> JobContext:
        job = JobContext(self._home, self._opener, request.open.hub, lambda _: None, lambda _: None)
        job.is_background, job.unasked_s, job.void = True, self._unasked_s, self._void
        self._post(partial(self._start, job, request))
        return job

    def _start(self, job: JobContext, request: Warm | Verify) -> None:
        try:
            self._jobs.start(job, request)
        except DeltafinError:  # A user's command is at work on the model.
            job.cancelled.set()

    def _stop_warming(self) -> None:
        running, self._warming = self._warming, None
        if running:
            running[1].cancelled.set()
            self._due.pop(running[0], None)

    def _run(self) -> None:
        while not self._is_stopped.wait(LOOK_S):
            try:
                self.look()
            except Exception as error:
                self._stop_warming()
                if str(error) != self._warning:
                    self._warning = str(error)
                    is_bug = not isinstance(error, DeltafinError | OSError)
                    log.warning("Idle jobs wait: %s", error, exc_info=is_bug)
