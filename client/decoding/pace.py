"""Steers a pass between its layers: whose rows go on, and whose progress is saved."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence

from deltafin.client.decoding.fair_share import FairShare
from deltafin.client.decoding.generation import Command, Generation
from deltafin.client.engine.sweep import Pace, SequenceStep
from deltafin.client.mlx_lock import give_way


class SharedPace(Pace):
    """Answers always go on. A prompt leaves when it is ahead, or when the scheduler has `news`."""

    def __init__(
        self,
        owners: dict[SequenceStep, Generation],
        share: FairShare,
        news: threading.Event,
        show: Callable[[Generation], None],
    ) -> None:
        self._owners, self._share, self._news, self._show = owners, share, news, show
        # Answers alone never hold each other up.
        self._is_timed = len(share) > len(owners) or any(it.is_reading for it in owners.values())
        self._has_worked = False
        self._since = time.perf_counter()

    def stays(self, step: SequenceStep) -> bool:
        owner = self._owners[step]
        if not owner.is_reading:
            return owner.command is Command.RUN
        self._show(owner)
        if owner.command is not Command.RUN:
            return False
        if step.layer == len(step.state):
            return True
        if self._has_worked and self._news.is_set():
            return False
        beside = [each for each in self._owners if each.layer == step.layer]
        return self._share.goes_on(owner, self._rows(beside))

    def passed(self, steps: Sequence[SequenceStep]) -> None:
        give_way()
        if not self._is_timed:
            return
        seconds, self._has_worked = time.perf_counter() - self._since, True
        self._share.charge(self._rows(steps), seconds)
        for owner in map(self._owners.__getitem__, steps):
            if owner.is_reading:
                owner.note_layer(seconds)
                owner.timing.note_read(*owner.progress)
        self._since = time.perf_counter()

    def is_cancelled(self, step: SequenceStep) -> bool:
        return self._owners[step].command is Command.CANCEL

    def is_alone(self) -> bool:
        return len(self._share) == 1 and not self._news.is_set()

    def _rows(self, steps: Sequence[SequenceStep]) -> dict[Hashable, int]:
        return {self._owners[step]: len(step.ids) for step in steps}
