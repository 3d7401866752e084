"""Runs each job on a thread of its own, for as long as the client that asked for it lives."""

import logging
import threading

from deltafin.daemon.jobs.job import Cancelled, Job
from deltafin.daemon.jobs.setup import set_up
from deltafin.daemon.jobs.verify import verify
from deltafin.daemon.protocol import Done, JobRequest, Refused, Remove, Reply, Setup, Verify
from deltafin.tiers.errors import DeltafinError, StoreError

log = logging.getLogger(__name__)


class Jobs:
    """One at a time for each model. A rerun waits for the job that its Ctrl-C cancelled."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Job, threading.Thread]] = {}

    def is_at_work_on(self, name: str) -> bool:
        job, thread = self._latest.get(name, (None, None))
        return bool(job and thread and thread.is_alive() and not job.cancelled.is_set())

    def start(self, job: Job, request: JobRequest) -> None:
        name = request.open.model
        if isinstance(request, Setup) and request.dry_run:
            threading.Thread(target=_run, args=(job, request, None), daemon=True).start()
            return
        if self.is_at_work_on(name):
            raise StoreError(f"Another command is at work on {name}: wait for it, or stop it.")
        _, before = self._latest.get(name, (None, None))
        thread = threading.Thread(target=_run, args=(job, request, before), daemon=True)
        self._latest[name] = job, thread
        thread.start()


def _run(job: Job, request: JobRequest, before: threading.Thread | None) -> None:
    what = f"{type(request).__name__.lower()} of {request.open.model}"
    result: Reply
    try:
        if before:
            before.join()
        job.check()
        log.info("Began the %s", what)
        result = _dispatch(job, request)
        log.info("Finished the %s", what)
    except Cancelled:
        log.info("Cancelled the %s", what)
        return
    except DeltafinError as error:
        log.warning("%s", error)
        result = Refused.of(error)
    except Exception as error:
        log.exception("The %s failed", what)
        result = Refused.of(StoreError(f"The {what} failed ({error!r}): see {job.home.log}."))
    job.cancelled.set()  # It is over, and the client's next command need not be refused.
    job.tell(result)


def _dispatch(job: Job, request: JobRequest) -> Done:
    match request:
        case Setup():
            return set_up(job, request)
        case Verify():
            return verify(job, request)
        case Remove():
            for model in job.opener.remove(request.open.model):
                job.drop_cached(model)
            return Done()
