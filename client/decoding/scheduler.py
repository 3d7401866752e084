"""Shared passes: all the running requests put their rows into one sweep over the weights.

A long prompt has a pass of its own, and takes turns with the others between layers. So does an
image, between the tower's steps.
Any thread may submit. Only the one that loaded the model computes.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from deltafin.client.decoding.fair_share import FairShare
from deltafin.client.decoding.generation import Command, Generation, SharedParts
from deltafin.client.decoding.pace import SharedPace
from deltafin.client.decoding.reporter import WorkReporter
from deltafin.client.drafts.length import PassEstimate
from deltafin.client.engine.long_step import LongStep
from deltafin.client.engine.rows import RowFileError
from deltafin.client.footprint import Claim
from deltafin.client.mlx_lock import computing, give_way
from deltafin.client.profile import Profile
from deltafin.client.requests.builder import Request
from deltafin.tiers.errors import BudgetError, DaemonError, DeltafinError

MOST_RUNNING = 8


class Scheduler:
    def __init__(self, shared: SharedParts, reporter: WorkReporter) -> None:
        self.most_running = MOST_RUNNING
        self._shared, self._engine = shared, shared.engine
        self._reporter = reporter
        self._share = FairShare()
        self._thread = threading.get_ident()
        self._arrivals: deque[Generation] = deque()
        self._generations: list[Generation] = []
        self._is_full = self._is_closed = self._has_shared = False
        self._news = threading.Event()
        self._busy = threading.Lock()

    def submit(self, request: Request, on_news: Callable[[], None] = lambda: None) -> Generation:
        if self._is_closed:
            raise DaemonError("This model is closed: load it again.")
        generation = Generation(self._shared, request, on_news, self._hear_command)
        self._reporter.add(generation)
        self._arrivals.append(generation)
        self._news.set()
        return generation

    def admit(self) -> None:
        """Finds memory for waiting generations, in order. One that can never fit ends now."""
        with self._busy:
            self._tidy()
            self._admit()

    def step(self, wait_s: float = 0) -> bool:
        """Makes one pass, if any generation wants it. One that fails ends alone."""
        with self._busy, computing():
            self._news.clear()
            self._tidy()
            self._admit()
            if running := self._running():
                self._reporter.begin()
                self._time_only(planned := self._plan(running))
                turn = self._next_turn(planned)
                if turn and turn[0].images.current:
                    self._encode(turn[0])
                else:
                    self._advance(turn)
                self._tidy()
                return True
            self._time_only([])
            if self._shared.saved:
                self._shared.saved.tidy()
        self._news.wait(wait_s)
        return False

    def close(self) -> None:
        """Unfinished generations end as interrupted, and what they computed is saved."""
        if self._is_closed:
            return
        self._is_closed = True
        for generation in [*self._generations, *self._arrivals]:
            generation.command = Command.CANCEL
        with contextlib.closing(self._reporter), contextlib.closing(self._shared), self._busy:
            self._tidy()

    def _hear_command(self) -> None:
        if threading.get_ident() != self._thread:
            self._news.set()
        elif self._busy.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._busy.release()

    def _running(self) -> list[Generation]:
        admitted = [each for each in self._generations if each.chunk and each.is_wanted]
        return admitted[: self.most_running]

    def _time_only(self, planned: list[Generation]) -> None:
        for generation in self._generations:
            generation.timing.set_running(generation in planned)

    def _others(self, generation: Generation) -> Claim:
        saved = self._shared.saved.size if self._shared.saved else 0
        others = (each.claim for each in self._generations if each is not generation)
        return sum(others, Claim(saved, saved))

    def _tidy(self) -> None:
        while self._arrivals:
            self._generations.append(self._arrivals.popleft())
        for generation in self._generations:
            if generation.command is Command.CANCEL or generation.answer.finish_reason:
                self._end(generation)
        self._generations = [each for each in self._generations if not each.is_over]
        self._reporter.end_prompt()
        if self._reporter.is_busy and not any(each.is_wanted for each in self._generations):
            self._reporter.end()
            self._engine.rest()

    def _admit(self) -> None:
        for generation in self._generations:
            if generation.chunk or not generation.is_wanted:
                continue
            running = self._running()
            if len(running) >= self.most_running or (running and self._is_full):
                return
            with self._isolating(generation):
                try:
                    generation.admit(self._others(generation))
                except BudgetError:
                    if not running:
                        raise
                    self._is_full = True

    def _plan(self, running: list[Generation]) -> list[Generation]:
        """Those that have a step. One may wait for another to save a beginning that both have."""
        answering = [each for each in running if not each.is_reading]
        estimate = PassEstimate(len(answering), len(answering))
        planned: list[Generation] = []
        for generation in answering + [each for each in running if each.is_reading]:
            if generation.is_reading and any(map(generation.waits_for, planned)):
                continue
            if not generation.step:
                with self._isolating(generation):
                    generation.plan(estimate, self._others(generation))
            if generation.step:
                planned.append(generation)
        return planned

    def _next_turn(self, planned: list[Generation]) -> list[Generation]:
        """The long prompt or image that has had least time, or else all that can share a pass."""
        self._share.begin(planned)
        sharing = [it for it in planned if not (isinstance(it.step, LongStep) or it.images.current)]
        if len(sharing) == len(planned):
            self._has_shared = False
            return sharing
        # Newcomers start level, so ties take turns: or a stream of them would have every pass.
        first = min(
            planned, key=lambda it: (self._share.used(it), (it in sharing) == self._has_shared)
        )
        self._has_shared = first in sharing
        return sharing if self._has_shared else [first]

    def _encode(self, generation: Generation) -> None:
        """Until its step has all its images, or it is another's turn."""
        with self._isolating(generation):
            while generation.images.current and generation.command is Command.RUN:
                started = time.perf_counter()
                generation.encode_some()
                self._share.charge({generation: 1}, time.perf_counter() - started)
                self._reporter.show_image(generation)
                give_way()
                if self._news.is_set() or not self._share.is_due(generation):
                    return

    def _advance(self, generations: list[Generation]) -> None:
        try:
            self._pass(generations)
        except RowFileError as error:
            with self._isolating(generations[0]):
                generations[0].do_without_files(error, self._others(generations[0]))
            return
        except Exception as error:
            # Whose rows were at fault shows when each goes on alone, from the layer that failed.
            for generation in generations:
                if len(generations) == 1:
                    self._end(generation, error)
                else:
                    self._advance([generation])
            return
        for generation in generations:
            if generation.step and generation.step.logits is not None:
                with self._isolating(generation):
                    generation.take(self._others(generation))
                if not generation.is_reading:
                    generation.timing.note_made()
                if not generation.answer.finish_reason:
                    self._tell(generation)

    def _pass(self, generations: list[Generation]) -> None:
        engine, owners = self._engine, {each.step: each for each in generations if each.step}
        is_whole = not any(each.is_reading or step.layer for step, each in owners.items())
        for step, each in owners.items():
            each.images.give(step)
        profile, before = Profile(), engine.store.delivered.copy()

        def show(generation: Generation) -> None:
            fetched = engine.store.delivered["remote"] - before["remote"]
            self._reporter.show_prompt(generation, fetched)

        self._reporter.begin_pass(profile)
        started = time.perf_counter()
        try:
            engine.run(list(owners), profile, SharedPace(owners, self._share, self._news, show))
        finally:
            # Timed pass by pass, so that a slow reader does not count.
            seconds = time.perf_counter() - started
            for generation in generations:
                generation.charge(seconds, profile, engine.store.delivered - before)
            self._reporter.end_prompt()
        if owners and is_whole and all(step.logits is not None for step in owners):
            self._shared.lengths.note_pass(sum(len(step.ids) for step in owners), seconds)

    @contextlib.contextmanager
    def _isolating(self, generation: Generation) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(generation, error)
        except BaseException:
            generation.command = Command.CANCEL  # It may have been struck halfway through a token.
            raise

    def _end(self, generation: Generation, error: Exception | None = None) -> None:
        if generation.is_over:
            return
        self._is_full, was_long = False, generation.claim.is_long
        try:
            generation.end(error)
        except Exception as failure:
            self._engine.observer.warn(f"A reply's state was not saved ({failure}).")
        if was_long and not self._is_closed:
            with contextlib.suppress(DeltafinError):  # The next request would meet it too.
                self._engine.memory_plan.settle(1, self._others(generation))
        self._tell(generation)

    def _tell(self, generation: Generation) -> None:
        try:
            generation.on_news()
        except Exception as error:
            self._end(generation, error)
