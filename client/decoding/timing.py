"""Times one request's layers and tokens, and says from that how far it is and how long it has."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from deltafin.daemon.protocol.activity import Activity, Phase

if TYPE_CHECKING:
    from deltafin.client.decoding.token_picker import TokenPicker
    from deltafin.client.engine.sweep import SequenceStep
    from deltafin.client.families.family import Network
    from deltafin.client.requests.builder import Request

PROMPT_FADING = 0.98
"""For each layer. Layers differ in kind, so many must count."""
ANSWER_FADING = 0.9
"""For each pass."""


class _Measured(NamedTuple):
    """One value, so that another thread never sees half of a change."""

    seconds: float = 0.0
    work: float = 0.0
    """Both are fading sums."""
    done: float = 0.0
    noted_at: float | None = None
    """None after a pause, which must not count."""
    latest_work: float = 0.0


class Speed:
    """By the wall clock, so the turns of other requests count. The first note only starts it."""

    def __init__(self, fading: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._fading, self._clock = fading, clock
        self._measured = _Measured()

    def note(self, done: float) -> None:
        old, now = self._measured, self._clock()
        work = done - old.done
        if old.noted_at is None or work <= 0:  # A prompt can have to start again.
            self._measured = old._replace(done=done, noted_at=now)
            return
        seconds = old.seconds * self._fading + now - old.noted_at
        self._measured = _Measured(seconds, old.work * self._fading + work, done, now, work)

    def pause(self) -> None:
        self._measured = self._measured._replace(noted_at=None)

    @property
    def seconds_each(self) -> float | None:
        measured = self._measured
        return measured.seconds / measured.work if measured.work else None

    def seconds_until(self, total: float) -> float | None:
        """It counts down between two notes, but never past the next."""
        seconds, work, done, noted_at, latest_work = self._measured
        if not work:
            return None
        since = 0.0 if noted_at is None else self._clock() - noted_at
        each = seconds / work
        return max(0.0, (total - done) * each - min(since, latest_work * each))


class RequestTiming:
    """The generating thread notes. Any thread may ask for the `activity`."""

    def __init__(
        self, request: "Request", number: int, picker: "TokenPicker", network: "Network"
    ) -> None:
        self._label = request.label or f"request {number + 1}"
        self._picker, self._layers = picker, network.layers
        most = request.options.max_new or 0
        # An answer that only the context limits ends long before that.
        self._most = most if len(request.prompt) + most < network.context else None
        self._prompt, self._answer = Speed(PROMPT_FADING), Speed(ANSWER_FADING)
        self._to_read = 0
        self._is_running = False

    def set_running(self, is_running: bool) -> None:
        if self._is_running and not is_running:
            self._prompt.pause()
            self._answer.pause()
        self._is_running = is_running

    def note_read(self, done: float, total: int) -> None:
        self._to_read = total
        self._prompt.note(done)

    def note_made(self) -> None:
        self._answer.note(len(self._picker.answer.output_ids))

    def activity(self, step: "SequenceStep | None", is_reading: bool, is_parked: bool) -> Activity:
        answer, left = self._picker.answer, None
        phase: Phase
        if answer.finish_reason or answer.error:
            phase = "answer"
        elif is_parked or not self._is_running:
            phase = "parked" if is_parked else "queued"
        elif is_reading:
            phase, left = "prompt", self._prompt.seconds_until(self._to_read)
        else:
            phase = "thinking" if self._picker.is_thinking else "answer"
            left = self._answer.seconds_until(self._most) if self._most else None
        given = len(answer.prompt_ids)
        return Activity(
            label=self._label,
            phase=phase,
            layer=min(step.layer, self._layers) if step else 0,
            layers=self._layers,
            read_tokens=min(given, max(answer.read_tokens, answer.stats.cached_tokens)),
            prompt_tokens=given,
            output_tokens=len(answer.output_ids),
            seconds_left=left,
            seconds_per_token=self._answer.seconds_each,
        )
