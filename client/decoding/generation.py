"""One request while it runs: its state, its rows for the next pass, and what it makes of them."""

import enum
import itertools
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from deltafin.client.arrays import shared_length
from deltafin.client.decoding.images import ImageEncoding, PromptImages
from deltafin.client.decoding.prompt import Prompt
from deltafin.client.decoding.scoring import ScoredPrompts, scorer_for
from deltafin.client.decoding.speculation import Speculation
from deltafin.client.decoding.timing import RequestTiming
from deltafin.client.decoding.token_picker import TokenPicker
from deltafin.client.drafts.drafter import Drafter
from deltafin.client.drafts.length import DraftLength, PassEstimate
from deltafin.client.engine.engine import Engine, checked_logits
from deltafin.client.engine.long_step import LongStep
from deltafin.client.engine.rows import RowFileError
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.footprint import Claim
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.profile import Profile
from deltafin.client.requests.builder import LEAST_BRANCH, Request
from deltafin.client.saved.states import SavedStates
from deltafin.daemon.protocol.activity import Activity

PLANNED_ANSWER = 256
WAITED_PART = 4
"""Tokens that another request will save are waited for if they are this part of its whole step."""

_numbers = itertools.count()


@dataclass
class SharedParts:
    """What all the generations of one model share."""

    engine: Engine
    drafter: Drafter | None
    saved: SavedStates | None
    lengths: DraftLength = field(default_factory=DraftLength)
    scored: ScoredPrompts = field(default_factory=ScoredPrompts)
    encodings: MutableMapping[bytes, ImageEncoding] = field(default_factory=WeakValueDictionary)

    def close(self) -> None:
        with ExitStack() as stack:
            for part in (self.saved, self.drafter):
                if part:
                    stack.callback(part.close)


class Command(enum.Enum):
    RUN = enum.auto()
    PARK = enum.auto()
    CANCEL = enum.auto()


class _State(NamedTuple):
    """One value, so that no interrupt can come between the two."""

    length: int
    caches: list[Cache]


class Generation:
    """Any thread may park, resume or cancel it, and read `answer`, `is_over` and `claim`."""

    def __init__(
        self,
        shared: SharedParts,
        request: Request,
        on_news: Callable[[], None],
        on_command: Callable[[], None],
    ) -> None:
        self._picker = TokenPicker(request, shared.engine.tokenizer, shared.engine.stop_ids)
        self.answer = self._picker.answer
        self.is_over = False
        """After this, `answer` has a `finish_reason` or an `error`, and changes no more."""
        self.command = Command.RUN
        self.on_news = on_news
        self.step: SequenceStep | None = None
        self.is_reading = True
        """Until the first new token."""
        self.images = PromptImages(shared.engine, request.images, shared.encodings)
        self.image_bytes = request.image_bytes
        self._shared = shared
        self._on_command = on_command
        self._request = request
        self._number = next(_numbers)
        self.timing = RequestTiming(request, self._number, self._picker, shared.engine.network)
        self._state = _State(0, [])
        self._drafts = Speculation(shared.engine, shared.drafter)
        # The last token is left out, since a request sent again needs its logits.
        marks = [*request.branches, len(request.prompt) - 1]
        marks = list(request.branches[:1]) if request.is_one_off else marks
        self._marks = sorted(set(marks) - {0}) if shared.saved else []
        self._saved_length = 0
        self._scorer = scorer_for(request, shared.engine, shared.scored)
        given = len(request.prompt) + len(request.options.resume)
        taps = shared.drafter.taps if shared.drafter else ()
        self._prompt = Prompt(
            shared.engine, shared.saved, self._picker.ids, given, self._marks, taps
        )

    def park(self) -> None:
        """It stops within a layer, and keeps its memory and all its work, even half a pass."""
        self._give(Command.PARK)

    def resume(self) -> None:
        self._give(Command.RUN)

    def cancel(self) -> None:
        """It stops within a layer, and ends as interrupted."""
        self._give(Command.CANCEL)

    @property
    def activity(self) -> Activity:
        """Any thread may read it."""
        return self.timing.activity(self.step, self.is_reading, self.command is Command.PARK)

    @property
    def is_wanted(self) -> bool:
        return self.command is Command.RUN and not self.is_over

    @property
    def chunk(self) -> int:
        """The most rows of the prompt that are computed at once. 0 until it has its memory."""
        return self._prompt.plan.chunk

    @property
    def claim(self) -> Claim:
        """On the client's memory."""
        if not self.chunk or self.is_over:
            return Claim()
        footprint = self._shared.engine.memory_plan.footprint
        own = footprint.working(self._positions, self.chunk if self.is_reading else 1)
        in_use = footprint.working(self._state.length, 0) if self._state.caches else 0
        if not self.is_reading:
            return Claim(own, in_use) + self._extra
        step, plan = self.step, self._prompt.plan
        if isinstance(step, LongStep):
            in_use, is_chunked = in_use + step.size, False
        else:
            is_chunked = self.is_wanted and self._prompt.is_long(self._state.length)
        return (
            Claim(own + plan.size, in_use, bool(plan.rows), plan.file_size, is_chunked)
            + self._extra
        )

    @property
    def progress(self) -> tuple[float, int]:
        """The prompt's tokens that are read, and those to read."""
        cached, step = self.answer.stats.cached_tokens, self.step
        layers = self._shared.engine.network.layers + 1
        done = self._state.length + (len(step.ids) * step.layer / layers if step else 0)
        return done - cached, len(self._picker.ids) - cached

    def admit(self, others: Claim) -> None:
        """Makes room for the prompt, or raises before any work is done."""
        saved, caches = self._saved_to_read(), self._shared.engine.network.make_cache()
        ids = self._scorer.reusable(self._keys)
        self._make_room(saved.known(ids, caches) if saved else 0, others)

    def waits_for(self, other: "Generation") -> bool:
        """Whether the other is about to save a long beginning that both have."""
        if self._state.caches or not self._saved_to_read() or not other._state.caches:
            return False
        if not (coming := [mark for mark in other._marks if mark > other._state.length]):
            return False
        ids = self._scorer.reusable_after(other._request, self._keys)
        shared = shared_length(ids, other._keys[: coming[-1]])
        if self._shared.engine.memory_plan.footprint.state:
            shared = max((mark for mark in coming if mark <= shared), default=0)
        step, done = other.step, other._state.length
        return shared - done >= max(LEAST_BRANCH, len(step.ids if step else ()) // WAITED_PART)

    def plan(self, estimate: PassEstimate, others: Claim) -> None:
        """Sets `step`."""
        shared, ids = self._shared, self._picker.ids
        with self._timed():
            if not self._state.caches:
                self._start(others)
            length, caches = self._state
            taps = self._drafts.taps
            if self.is_reading:
                with shared.engine.on_device():
                    self.step = self._prompt.step(length, caches, taps)
                self.step.reader = self._scorer.reader(length)
                self.images.plan(self.step, length)
            else:
                self._extend(others)
                room = self._picker.room - 1
                drafted = self._drafts.propose(ids, room, shared.lengths, estimate, self._profile)
                self.step = SequenceStep(ids[length:] + drafted, caches, 1 + len(drafted), (), taps)

    def encode_some(self) -> None:
        """A short step of the tower's work on the image that its step waits for."""
        if current := self.images.current:
            with self._timed():
                current[1].advance()

    def note_layer(self, seconds: float) -> None:
        """Its prompt has been through one more. A checkpoint may follow."""
        self.answer.read_tokens = int(self.progress[0]) + self.answer.stats.cached_tokens
        if self.step and self._prompt.is_due(self.step, seconds) and self._request.may_be_saved():
            self._save_read()
            self._prompt.save(self.step, self._state.length)

    def do_without_files(self, error: RowFileError, others: Claim) -> None:
        """Its step starts again, in as many parts as memory needs."""
        self.step = None
        self._prompt.do_without_files(error)
        self._make_room(self._state.length, others)

    def charge(self, seconds: float, profile: Profile, delivered: dict[str, int]) -> None:
        stats = self.answer.stats
        stats.prefill_s += seconds * self.is_reading
        stats.decode_s += seconds * (not self.is_reading)
        self._profile.add(profile)
        for tier, size in delivered.items():
            stats.bytes[tier] += size

    def take(self, others: Claim) -> None:
        """Takes the results of its step, which is through."""
        step, engine, start = self.step, self._shared.engine, self._state.length
        assert step
        if self.is_reading:
            self.answer.read_tokens = start + len(step.ids)
            if step.scored:
                self.answer.prompt_logprobs = self._scorer.finish()
        with self._timed():
            rows = len(step.ids) - len(self._drafts.draft.ids) + self._accept(step)
            self._profile.tokens += rows
            with engine.on_device():
                self._state, self.step = _State(start + rows, step.state_after(rows)), None
                self._drafts.observe(step, rows)
                for mark in step.marks:
                    self._save(start + mark, step.state_after(mark))
                if self.is_reading:
                    self._end_prompt_step(step, others)
            self._report(step, start, rows)
            if not self.is_reading:
                self._drafts.widen_after(rows, lambda: self._extend(others))
        if self.is_reading and step.scored:
            self.is_reading = False
            engine.memory_plan.settle(self._state.length, others + self._extra)

    def end(self, error: Exception | None = None) -> None:
        """Saves what was computed, and lets go of it."""
        answer, (length, caches) = self.answer, self._state
        try:
            if length and not self._request.is_one_off:
                with self._shared.engine.on_device():
                    self._save(length, caches)
            if answer.finish_reason == "length" and self._picker.is_thinking and answer.output_ids:
                self._shared.engine.observer.warn(
                    f"Thinking used up all {len(answer.output_ids):,} tokens before an answer "
                    f"began: {self._request.advice}."
                )
        finally:
            self._state, self.step = _State(0, []), None
            self._prompt.close()
            self.images.close()
            self._drafts.close()
            if not answer.finish_reason:
                answer.error, answer.finish_reason = error, None if error else "interrupt"
            self.is_over = True

    def _give(self, command: Command) -> None:
        # With no lock on the way, since the collector may cancel.
        if self.command is not Command.CANCEL:
            self.command = command
        self._on_command()

    @property
    def _profile(self) -> Profile:
        return self.answer.profiles["prefill" if self.is_reading else "decode"]

    @property
    def _keys(self) -> list[int]:
        """What stands for its ids wherever work is reused."""
        ids, request = self._picker.ids, self._request
        return request.keys + ids[len(request.prompt) :] if request.images else ids

    @property
    def _positions(self) -> int:
        return len(self._picker.ids) + min(self._picker.room, PLANNED_ANSWER)

    @property
    def _extra(self) -> Claim:
        """What it needs beyond a plain sequence: its states at the marks, and its drafts."""
        state = self._shared.engine.memory_plan.footprint.state
        size = (len(self._marks) * state + self._scorer.size) * self.is_reading
        size += self._drafts.size(self._positions, self.chunk, self.is_reading)
        return Claim(size) + self.images.claim

    def _saved_to_read(self) -> SavedStates | None:
        """Only a token that is computed has routes."""
        return None if self._request.options.routes else self._shared.saved

    def _make_room(self, cached: int, others: Claim) -> None:
        self.images.go_on_from(cached)
        self._prompt.make_room(cached, self._positions, others + self._extra)

    def _extend(self, others: Claim) -> None:
        self._shared.engine.memory_plan.extend(len(self._picker.ids), others + self._extra)

    def _start(self, others: Claim) -> None:
        shared, saved, length = self._shared, self._saved_to_read(), 0
        with shared.engine.on_device():
            caches = shared.engine.network.make_cache()
            self._drafts.start()
            self._scorer.recall()
            ids, both = self._scorer.reusable(self._keys), [*caches, *self._drafts.histories]
            most = self._prompt.look_for_checkpoint(
                self._keys, lambda: saved.known(ids, both) if saved else 0
            )
            if saved:
                length = self._saved_length = saved.restore(ids[:most], both)
                if not self._prompt.found:
                    self._marks[:] = sorted({*self._marks, *self._scorer.branches(length)})
        self._make_room(length, others)  # Again, since a file may have proved damaged.
        self.answer.stats.cached_tokens = min(length, len(self._request.prompt))
        self._state = _State(length, caches)

    def _end_prompt_step(self, step: SequenceStep, others: Claim) -> None:
        if self._prompt.has_checkpoint and self._shared.saved:
            # The saved state takes its place, so that no kill between the two loses the work.
            if not step.scored:
                self._save_read()
            self._shared.saved.flush()
        self._prompt.end_step()
        self.images.go_on_from(self._state.length)
        if isinstance(step, LongStep) and not step.scored:
            self._make_room(self._state.length, others)

    def _save_read(self) -> None:
        """The steps that are through, which a checkpoint builds on."""
        length, caches = self._state
        if self._shared.saved and length > self._saved_length:
            self._save(length, caches)
            self._shared.saved.flush()
            self._saved_length = length

    def _save(self, length: int, caches: list[Cache]) -> None:
        histories = self._drafts.histories
        is_whole = all(history.offset >= length for history in histories)
        if self._shared.saved and is_whole and self._request.may_be_saved():
            self._shared.saved.save(self._keys[:length], [*caches, *histories])

    def _accept(self, step: SequenceStep) -> int:
        """Adds the tokens that the step gives, and counts the drafts that were right."""
        stats, output, draft = self.answer.stats, self.answer.output_ids, self._drafts.draft
        before, accepted = len(output), 0
        for logits in checked_logits(step):
            is_right = self._picker.choose(logits) == draft.ids[accepted : accepted + 1]
            if not is_right or self.answer.finish_reason:
                break
            accepted += 1
        self._shared.lengths.note_tokens(draft, output[before:])
        stats.passes += not self.is_reading
        stats.drafted += len(draft.ids)
        stats.accepted += accepted
        return accepted

    def _report(self, step: SequenceStep, start: int, rows: int) -> None:
        routes, count = step.routes(), len(step.ids)
        kept = None if rows == count else [row < rows for row in range(count)]
        positions = range(start, start + count)
        self._shared.engine.store.report(routes, [self._number] * count, positions, kept)
        if self._request.options.routes:
            self.answer.routes.append(routes[:rows])

    @contextmanager
    def _timed(self) -> Iterator[None]:
        store = self._shared.engine.store
        started, before = time.perf_counter(), store.delivered.copy()
        yield
        self.charge(time.perf_counter() - started, Profile(), store.delivered - before)
