"""Shared passes: all the running requests put their rows into one sweep over the weights.

Any thread may submit, park, resume and cancel. One thread, the one that loaded the model, computes.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from deltafin.client.awake import awake
from deltafin.client.decoding.generation import Command, Generation, SharedParts
from deltafin.client.decoding.request import Request
from deltafin.client.drafts.choice import choose_drafter
from deltafin.client.drafts.length import DraftLength, PassEstimate
from deltafin.client.engine.engine import Engine
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.footprint import Claim
from deltafin.client.profile import Profile
from deltafin.client.saved.states import open_saved
from deltafin.tiers.errors import BudgetError, DaemonError
from deltafin.tiers.sizes import format_size

MOST_RUNNING = 8


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        drafter = choose_drafter(engine)
        self.means = SharedParts(engine, drafter, open_saved(engine, drafter), DraftLength())
        self.most_running = MOST_RUNNING
        self._engine = engine
        self._thread = threading.get_ident()
        self._arrivals: deque[Generation] = deque()
        self._jobs: list[Generation] = []
        self._is_full = self._is_closed = False
        self._news = threading.Event()
        self._busy = threading.Lock()
        self._awake: contextlib.ExitStack | None = None

    def submit(self, request: Request, on_news: Callable[[], None] = lambda: None) -> Generation:
        """`on_news` is called on the generating thread whenever the job's answer may have grown."""
        if self._is_closed:
            raise DaemonError("This model is closed: load it again.")
        job = Generation(self.means, request, on_news)
        self._arrivals.append(job)
        self._news.set()
        return job

    def park(self, job: Generation) -> None:
        """It stops within a layer, and keeps its memory and all its work, even half a pass."""
        self._wish(job, Command.PARK)

    def resume(self, job: Generation) -> None:
        self._wish(job, Command.RUN)

    def cancel(self, job: Generation) -> None:
        """It stops within a layer, and ends as interrupted."""
        job.wish = Command.CANCEL  # With no lock on the way, since the collector may call this.
        if threading.get_ident() != self._thread:
            self._news.set()
        elif self._busy.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._busy.release()

    def wait(self, timeout: float | None = None) -> None:
        """When `step` finds nothing to do: sleeps until another thread may have changed that."""
        self._news.wait(timeout)

    def admit(self) -> None:
        """Finds memory for the waiting jobs in their order. One that can never fit ends now."""
        with self._busy:
            self._tidy()
            self._admit()

    def step(self) -> bool:
        """Makes one pass, unless no job wants one. A job's exception ends that job alone."""
        with self._busy:
            self._news.clear()
            self._tidy()
            self._admit()
            if not (running := self._running()):
                return False
            if not self._awake:
                self._awake = contextlib.ExitStack()
                self._awake.enter_context(awake())
            self._advance(self._plan(running))
            self._tidy()
            return True

    def close(self) -> None:
        """Unfinished jobs end as interrupted, and what they computed is saved."""
        if self._is_closed:
            return
        self._is_closed, means = True, self.means
        for job in [*self._jobs, *self._arrivals]:
            job.wish = Command.CANCEL
        with contextlib.ExitStack() as stack:
            for part in (means.saved, means.drafter):
                if part:
                    stack.callback(part.close)
            with self._busy:
                self._tidy()

    def _wish(self, job: Generation, wish: Command) -> None:
        if job.wish is not Command.CANCEL:
            job.wish = wish
            self._news.set()

    def _running(self) -> list[Generation]:
        wanted = [job for job in self._jobs if job.chunk and job.wish is Command.RUN]
        return [job for job in wanted if not job.is_over][: self.most_running]

    def _others(self, job: Generation) -> Claim:
        saved = self.means.saved.size if self.means.saved else 0
        return sum((other.claim for other in self._jobs if other is not job), Claim(saved, saved))

    def _tidy(self) -> None:
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        for job in self._jobs:
            if job.wish is Command.CANCEL or job.answer.finish_reason:
                self._end(job)
        self._jobs = [job for job in self._jobs if not job.is_over]
        if self._awake and not any(job.wish is Command.RUN for job in self._jobs):
            self._awake.close()
            self._awake = None
            self._engine.rest()

    def _admit(self) -> None:
        for job in self._jobs:
            if job.chunk or job.wish is not Command.RUN or job.is_over:
                continue
            running = self._running()
            if len(running) >= self.most_running or (running and self._is_full):
                return
            with self._isolating(job):
                try:
                    job.admit(self._others(job))
                except BudgetError:
                    if not running:
                        raise
                    self._is_full = True

    def _plan(self, running: list[Generation]) -> list[Generation]:
        """Those that are answering come first, and prompts share the rows that are left."""
        answering = [job for job in running if not job.is_reading]
        tally, rows, planned = PassEstimate(len(answering), len(answering)), 0, list[Generation]()
        for job in answering + [job for job in running if job.is_reading]:
            room = self._engine.backend.most_rows - rows
            if job.is_reading and (room < 1 or any(map(job.waits_for, planned))):
                continue
            if not job.step:
                with self._isolating(job):
                    job.plan(max(1, room), tally, self._others(job))
            if job.step:
                planned.append(job)
                rows += len(job.step.ids)
        return planned

    def _advance(self, jobs: list[Generation]) -> None:
        try:
            self._pass(jobs)
        except Exception as error:
            # Whose rows were at fault shows when each goes on alone, from the layer that failed.
            for job in jobs:
                if len(jobs) == 1:
                    self._end(job, error)
                else:
                    self._advance([job])
            return
        for job in jobs:
            if job.step and job.step.logits is not None:
                with self._isolating(job):
                    job.take(self._others(job))
                if not job.answer.finish_reason:
                    self._tell(job)

    def _pass(self, jobs: list[Generation]) -> None:
        engine, owners = self._engine, {job.step: job for job in jobs if job.step}
        reader = next((job for job in jobs if job.is_reading), None)
        is_whole = not reader and not any(step.layer for step in owners)
        profile, before = Profile(), engine.session.delivered.copy()

        def stays(step: SequenceStep) -> bool:
            if reader and owners[step] is reader:
                self._show(reader, engine.session.delivered["remote"] - before["remote"])
            return owners[step].wish is Command.RUN

        started = time.perf_counter()
        try:
            engine.run(list(owners), profile, stays)
        finally:
            # Timed pass by pass, so that a slow reader does not count.
            seconds = time.perf_counter() - started
            for job in jobs:
                job.charge(seconds, profile, engine.session.delivered - before)
            if reader and reader.step and (reader.step.scored or reader.step.logits is None):
                self._show(reader, 0, is_over=True)
        if owners and is_whole and all(step.logits is not None for step in owners):
            self.means.pace.note_pass(sum(len(step.ids) for step in owners), seconds)

    def _show(self, job: Generation, fetched: int, is_over: bool = False) -> None:
        done, total = job.progress
        label = f"Reading {total:,} token{'s' * (total > 1)}"
        if fetched := fetched + job.answer.stats.bytes["remote"]:
            label += f", {format_size(fetched)} downloaded"
        self._engine.observer.progress(label, total if is_over else done, total)

    @contextlib.contextmanager
    def _isolating(self, job: Generation) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(job, error)
        except BaseException:
            job.wish = Command.CANCEL  # It may have been struck halfway through a token.
            raise

    def _end(self, job: Generation, error: Exception | None = None) -> None:
        if job.is_over:
            return
        self._is_full = False
        try:
            job.end(error)
        except Exception as failure:
            self._engine.observer.warn(f"A reply's state was not saved ({failure}).")
        self._tell(job)

    def _tell(self, job: Generation) -> None:
        try:
            job.on_news()
        except Exception as error:
            self._end(job, error)
