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
        self.shared = SharedParts(engine, drafter, open_saved(engine, drafter), DraftLength())
        self.most_running = MOST_RUNNING
        self._engine = engine
        self._thread = threading.get_ident()
        self._arrivals: deque[Generation] = deque()
        self._generations: list[Generation] = []
        self._is_full = self._is_closed = False
        self._news = threading.Event()
        self._busy = threading.Lock()
        self._awake: contextlib.ExitStack | None = None

    def submit(self, request: Request, on_news: Callable[[], None] = lambda: None) -> Generation:
        """`on_news` is called on the generating thread whenever the answer may have grown."""
        if self._is_closed:
            raise DaemonError("This model is closed: load it again.")
        generation = Generation(self.shared, request, on_news)
        self._arrivals.append(generation)
        self._news.set()
        return generation

    def park(self, generation: Generation) -> None:
        """It stops within a layer, and keeps its memory and all its work, even half a pass."""
        self._command(generation, Command.PARK)

    def resume(self, generation: Generation) -> None:
        self._command(generation, Command.RUN)

    def cancel(self, generation: Generation) -> None:
        """It stops within a layer, and ends as interrupted."""
        generation.command = (
            Command.CANCEL
        )  # With no lock on the way, since the collector may call this.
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
        """Finds memory for waiting generations, in order. One that can never fit ends now."""
        with self._busy:
            self._tidy()
            self._admit()

    def step(self) -> bool:
        """Makes one pass, if any generation wants it. One that fails ends alone."""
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
        """Unfinished generations end as interrupted, and what they computed is saved."""
        if self._is_closed:
            return
        self._is_closed, shared = True, self.shared
        for generation in [*self._generations, *self._arrivals]:
            generation.command = Command.CANCEL
        with contextlib.ExitStack() as stack:
            for part in (shared.saved, shared.drafter):
                if part:
                    stack.callback(part.close)
            with self._busy:
                self._tidy()

    def _command(self, generation: Generation, command: Command) -> None:
        if generation.command is not Command.CANCEL:
            generation.command = command
            self._news.set()

    def _running(self) -> list[Generation]:
        wanted = [
            generation
            for generation in self._generations
            if generation.chunk and generation.command is Command.RUN
        ]
        return [generation for generation in wanted if not generation.is_over][: self.most_running]

    def _others(self, generation: Generation) -> Claim:
        saved = self.shared.saved.size if self.shared.saved else 0
        return sum(
            (other.claim for other in self._generations if other is not generation),
            Claim(saved, saved),
        )

    def _tidy(self) -> None:
        while self._arrivals:
            self._generations.append(self._arrivals.popleft())
        for generation in self._generations:
            if generation.command is Command.CANCEL or generation.answer.finish_reason:
                self._end(generation)
        self._generations = [
            generation for generation in self._generations if not generation.is_over
        ]
        if self._awake and not any(
            generation.command is Command.RUN for generation in self._generations
        ):
            self._awake.close()
            self._awake = None
            self._engine.rest()

    def _admit(self) -> None:
        for generation in self._generations:
            if generation.chunk or generation.command is not Command.RUN or generation.is_over:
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
        """Those that are answering come first, and prompts share the rows that are left."""
        answering = [generation for generation in running if not generation.is_reading]
        tally, rows, planned = PassEstimate(len(answering), len(answering)), 0, list[Generation]()
        for generation in answering + [
            generation for generation in running if generation.is_reading
        ]:
            room = self._engine.backend.most_rows - rows
            if generation.is_reading and (room < 1 or any(map(generation.waits_for, planned))):
                continue
            if not generation.step:
                with self._isolating(generation):
                    generation.plan(max(1, room), tally, self._others(generation))
            if generation.step:
                planned.append(generation)
                rows += len(generation.step.ids)
        return planned

    def _advance(self, generations: list[Generation]) -> None:
        try:
            self._pass(generations)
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
                if not generation.answer.finish_reason:
                    self._tell(generation)

    def _pass(self, generations: list[Generation]) -> None:
        engine, owners = (
            self._engine,
            {generation.step: generation for generation in generations if generation.step},
        )
        reader = next((generation for generation in generations if generation.is_reading), None)
        is_whole = not reader and not any(step.layer for step in owners)
        profile, before = Profile(), engine.store.delivered.copy()

        def stays(step: SequenceStep) -> bool:
            if reader and owners[step] is reader:
                self._show(reader, engine.store.delivered["remote"] - before["remote"])
            return owners[step].command is Command.RUN

        started = time.perf_counter()
        try:
            engine.run(list(owners), profile, stays)
        finally:
            # Timed pass by pass, so that a slow reader does not count.
            seconds = time.perf_counter() - started
            for generation in generations:
                generation.charge(seconds, profile, engine.store.delivered - before)
            if reader and reader.step and (reader.step.scored or reader.step.logits is None):
                self._show(reader, 0, is_over=True)
        if owners and is_whole and all(step.logits is not None for step in owners):
            self.shared.lengths.note_pass(sum(len(step.ids) for step in owners), seconds)

    def _show(self, generation: Generation, fetched: int, is_over: bool = False) -> None:
        done, total = generation.progress
        label = f"Reading {total:,} token{'s' * (total > 1)}"
        if fetched := fetched + generation.answer.stats.bytes["remote"]:
            label += f", {format_size(fetched)} downloaded"
        self._engine.observer.progress(label, total if is_over else done, total)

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
        self._is_full = False
        try:
            generation.end(error)
        except Exception as failure:
            self._engine.observer.warn(f"A reply's state was not saved ({failure}).")
        self._tell(generation)

    def _tell(self, generation: Generation) -> None:
        try:
            generation.on_news()
        except Exception as error:
            self._end(generation, error)
