"""What the user and the system hear of the scheduler's work: progress, and not to sleep."""

import contextlib

from deltafin.client.awake import awake
from deltafin.client.decoding.generation import Generation
from deltafin.client.observer import Observer
from deltafin.tiers.sizes import format_size


class WorkReporter:
    def __init__(self, observer: Observer) -> None:
        self.is_busy = False
        self._observer = observer
        self._awake = contextlib.ExitStack()

    def begin(self) -> None:
        if not self.is_busy:
            self._awake.enter_context(awake())
            self.is_busy = True

    def end(self) -> None:
        self.is_busy = False
        self._awake.close()

    def show_prompt(self, generation: Generation, fetched: int, is_over: bool = False) -> None:
        """`fetched` is what the pass under way has downloaded so far."""
        done, total = generation.progress
        label = f"Reading {total:,} token{'s' * (total > 1)}"
        if fetched := fetched + generation.answer.stats.bytes["remote"]:
            label += f", {format_size(fetched)} downloaded"
        self._observer.progress(label, total if is_over else done, total)
