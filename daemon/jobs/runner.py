"""Runs each job on a thread of its own, for as long as the client that asked for it lives."""

import contextlib
import logging
import threading
from dataclasses import dataclass

from msgspec.structs import replace

from deltafin.daemon.jobs.context import Cancelled, JobContext
from deltafin.daemon.jobs.drives import change_drives
from deltafin.daemon.jobs.importing import forget_import, import_folder
from deltafin.daemon.jobs.setup import set_up
from deltafin.daemon.jobs.tower import fetch_tower
from deltafin.daemon.jobs.verify import verify
from deltafin.daemon.jobs.warm import warm
from deltafin.daemon.protocol import Done, JobRequest, Progress, Refused, Reply, jobs
from deltafin.daemon.protocol.jobs import EVERY_MODEL, JobState
from deltafin.tiers.errors import DeltafinError, SlotHeld, StoreError, explained

log = logging.getLogger(__name__)

TOWER = "download of the tower"


@dataclass(frozen=True)
class _Run:
    job: JobContext
    kind: str
    name: str
    thread: threading.Thread

    @property
    def is_at_work(self) -> bool:
        return self.thread.is_alive() and not self.job.cancelled.is_set()


class JobRunner:
    """One at a time for each model. A rerun waits for the job that its Ctrl-C cancelled."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def describe(self) -> list[JobState]:
        return [JobState(r.kind, r.name, *r.job.progress) for r in self._runs if r.is_at_work]

    def start(self, job: JobContext, request: JobRequest) -> None:
        name = request.open.model
        kinds: dict[type, str] = {jobs.ChangeDrives: "drives", jobs.FetchTower: TOWER}
        kind = kinds.get(type(request), type(request).__name__.lower())
        what = "change of the store" if name == EVERY_MODEL else f"{kind} of {name}"
        if _is_dry(request):
            threading.Thread(target=_run, args=(job, request, what, []), daemon=True).start()
            return
        self._runs = [run for run in self._runs if run.thread.is_alive()]
        rivals = [run for run in self._runs if run.name == name or EVERY_MODEL in (run.name, name)]
        # An answer waits for a tower, so only another download of it goes first.
        rivals = [
            run
            for run in rivals
            if (run.kind == TOWER) == (kind == TOWER) or isinstance(request, jobs.Remove)
        ]
        for run in rivals if kind != TOWER else ():
            if run.is_at_work and (job.is_background or not run.job.is_background):
                on = "the drives" if run.name == EVERY_MODEL else run.name
                raise StoreError(f"Another command is at work on {on}: wait for it, or stop it.")
        for run in rivals if kind != TOWER else ():
            run.job.cancelled.set()
        before = [run.thread for run in rivals]
        thread = threading.Thread(target=_run, args=(job, request, what, before), daemon=True)
        self._runs.append(_Run(job, kind, name, thread))
        thread.start()


def _run(job: JobContext, request: JobRequest, what: str, before: list[threading.Thread]) -> None:
    result: Reply
    try:
        for thread in before:
            thread.join(1)
            while thread.is_alive():
                job.check()
                job.tell(Progress("Waiting for an earlier command to end", 0, 1))
                thread.join(1)
        job.check()
        log.info("Began the %s", what)
        try:
            result = _dispatch(job, request)
        finally:
            if not _is_dry(request):
                job.opener.keeper.check_all()
                _flush_drives(job)
        if not job.is_background:
            result = replace(result, mended=job.opener.keeper.take_news())
        log.info("Finished the %s", what)
    except Cancelled:
        log.info("Cancelled the %s", what)
        return
    except DeltafinError as error:
        log.warning("%s", error)
        result = Refused.of(error)
    except OSError as error:
        log.warning("The %s failed: %s", what, error)
        result = Refused.of(StoreError(f"The {what} failed. {explained(error)}"))
    except Exception as error:
        log.exception("The %s failed", what)
        result = Refused.of(StoreError(f"The {what} failed ({error!r}): see {job.home.log}."))
    job.cancelled.set()  # It is over, and the client's next command need not be refused.
    job.tell(result)


def _is_dry(request: JobRequest) -> bool:
    return isinstance(request, jobs.Setup | jobs.FetchTower) and request.dry_run


def _flush_drives(job: JobContext) -> None:
    """Whoever hears that a job is over may unplug a drive, or delete what it was copied from."""
    for drive in job.opener.drives.all:
        if drive.is_up:
            with contextlib.suppress(SlotHeld):
                drive.flush()


def _dispatch(job: JobContext, request: JobRequest) -> Done:
    match request:
        case jobs.Setup():
            return set_up(job, request)
        case jobs.Verify():
            return verify(job, request)
        case jobs.Warm():
            return warm(job, request)
        case jobs.FetchTower():
            return fetch_tower(job, request)
        case jobs.Import():
            return import_folder(job, request)
        case jobs.ForgetImport():
            return forget_import(job, request)
        case jobs.ChangeDrives():
            return change_drives(job, request)
        case jobs.Remove():
            for model in job.opener.remove(request.open.model):
                job.drop_cached(model)
            return Done()
