"""Keeps track of the requests: who waits for which, what is parked, and what is remembered.

All of it runs on the event loop, but for `TrackedRequest.tell`.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from deltafin.client.decoding.answer import Answer
from deltafin.client.decoding.generation import Command, Generation
from deltafin.client.requests.builder import Request
from deltafin.client.server.errors import ApiError, full_queue_error, stopping_error
from deltafin.client.server.health import HealthProbe
from deltafin.client.server.limits import Limits
from deltafin.client.server.model_thread import ModelThread
from deltafin.client.server.served_model import PreparedRequest
from deltafin.tiers.errors import BudgetError, InputError
from deltafin.tiers.sizes import format_size

FIGURES = "running", "queued", "parked", "parked_bytes"
_ID_BYTES, _PIECE_BYTES = 40, 300


@dataclass(eq=False)
class Subscriber:
    """One connection's interest in a request."""

    wants_tokens: bool
    """Whether each token wakes it, and not only the end."""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    is_repeat: bool = False
    """Whether the answer was ready when it came."""
    is_served: bool = False
    gives_up: bool = False
    """Set before it leaves, it ends the work rather than parking it, unless another waits."""


@dataclass(eq=False)
class TrackedRequest:
    key: bytes
    is_repeatable: bool
    loop: asyncio.AbstractEventLoop
    answers: list[Answer] = field(default_factory=list)
    generations: dict[int, Generation] = field(default_factory=dict)
    """By choice. A generation holds its whole request, so one that is over is let go."""
    subscribers: tuple[Subscriber, ...] = ()
    left_at: float = 0.0
    is_counted: bool = False
    room: "asyncio.Future[None] | None" = None
    """The unloading of another model, after which it is tried again."""

    @property
    def is_done(self) -> bool:
        return all(map(is_whole, self.answers))

    @property
    def live(self) -> list[Generation]:
        going = (each for each in self.generations.values() if not _is_over(each.answer))
        return [each for each in going if each.command is not Command.CANCEL]

    @property
    def image_bytes(self) -> int:
        """Its choices share the files."""
        return max((generation.image_bytes for generation in self.live), default=0)

    @property
    def claim(self) -> int:
        return sum(generation.claim.size for generation in self.live) + self.image_bytes

    @property
    def size(self) -> int:
        """Roughly, of its answers."""
        ids = sum(len(each.prompt_ids) for each in self.answers)
        pieces = sum(len(each.pieces) for each in self.answers)
        candidates = sum(
            len(logprobs) * (1 + len(last.top))
            for each in self.answers
            for logprobs in (each.logprobs, each.prompt_logprobs)
            for last in logprobs[-1:]
        )
        return ids * _ID_BYTES + (pieces + candidates) * _PIECE_BYTES

    def tell(self, choice: int | None = None) -> None:
        """From any thread. A token wakes only those who stream, since waking costs the model."""
        is_over = choice is None or _is_over(self.answers[choice])
        for subscriber in self.subscribers:
            if (is_over or subscriber.wants_tokens) and not subscriber.news.is_set():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self.loop.call_soon_threadsafe(subscriber.news.set)


def is_whole(answer: Answer) -> bool:
    return answer.finish_reason in ("stop", "length")


def _is_over(answer: Answer) -> bool:
    return bool(answer.finish_reason or answer.error)


class RequestTracker:
    def __init__(self, thread: ModelThread, limits: Limits) -> None:
        self._thread, self._model = thread, thread.model
        self.limits, self.observer = limits, thread.model.observer
        self._attended: list[TrackedRequest] = []
        self._kept: OrderedDict[TrackedRequest, None] = OrderedDict()
        """Those that nobody waits for, the longest left first."""
        self._is_closed = False
        self.on_done: Callable[[Sequence[Answer]], None] = lambda _: None
        """Once for each request, however many waited for it."""
        self.make_room: Callable[[], asyncio.Future[None] | None] = lambda: None
        """Unloads another model, if one is idle."""
        self.freeable: Callable[[], int | None] = lambda: 0
        """The most bytes that `make_room` could ever free. None while a model is unloading."""
        self.health = HealthProbe(self._model)
        self._model.limit_parallel(limits.parallel)
        thread.on_end = self._tell_all

    @property
    def problem(self) -> ApiError | None:
        """Why nothing can be answered any more."""
        if self._is_closed:
            return stopping_error()
        if void := self._model.void:
            return ApiError(f"{void} Restart the server.", code="model_unavailable", status=503)
        if not self._thread.is_alive:
            message = "The generating thread has died: see the server's log, and restart it."
            return ApiError(message, code="server_error", status=503)
        return None

    @property
    def has_work(self) -> bool:
        """Running, queued or parked."""
        return bool(self._attended) or any(tracked.live for tracked in self._kept)

    def figures(self) -> dict[str, int]:
        active = [generation for tracked in self._attended for generation in tracked.live]
        running = min(self.limits.parallel, sum(bool(generation.chunk) for generation in active))
        parked = sum(len(tracked.live) for tracked in self._kept)
        held = sum(tracked.claim for tracked in self._kept)
        return dict(zip(FIGURES, (running, len(active) - running, parked, held), strict=True))

    @contextlib.contextmanager
    def attending(
        self, prepared: PreparedRequest, subscriber: Subscriber
    ) -> Iterator[TrackedRequest]:
        """The work goes on for as long as somebody is in this block."""
        if problem := self.problem:
            raise problem
        tracked = self._find(prepared)
        subscriber.is_repeat = bool(tracked and tracked.is_done)
        if not tracked or not (tracked.subscribers or tracked.is_done):
            self._check_room(prepared.requests)
        if not tracked:
            loop, answers = asyncio.get_running_loop(), [Answer() for _ in prepared.requests]
            tracked = TrackedRequest(prepared.key, prepared.is_repeatable, loop, answers)
        if not tracked.subscribers:
            self._kept.pop(tracked, None)
            self._attended.append(tracked)
        tracked.subscribers += (subscriber,)
        try:
            self._run(tracked, prepared)
            yield tracked
        finally:
            self._leave(tracked, subscriber)

    def failure(self, tracked: TrackedRequest, prepared: PreparedRequest) -> Exception | None:
        """What keeps the request from ever being done."""
        error = next((answer.error for answer in tracked.answers if answer.error), None)
        if isinstance(error, BudgetError) and not tracked.room and self._cannot_fit(tracked):
            return self.problem or error
        if isinstance(error, BudgetError) and not self.problem:
            if tracked.room and tracked.room.done():
                tracked.room = None
                self._run(tracked, prepared)
                return None
            if not tracked.room and (room := self.make_room()):
                tracked.room = room
                room.add_done_callback(lambda _: tracked.tell())
            if tracked.room:
                return None
        holding = [each for each in self._kept if each.claim]
        if isinstance(error, BudgetError) and holding:
            # Somebody who waits comes before those who may never return.
            self._release(holding[0])
            self._run(tracked, prepared)
            return None
        return None if tracked.is_done else self.problem or error

    def tidy(self) -> None:
        """Keeps to the caps. Call it now and then too, since parked work also grows old."""
        limits, kept = self.limits, self._kept
        size = sum(tracked.size for tracked in kept)
        while len(kept) > limits.kept_requests or (size > limits.kept_memory and len(kept) > 1):
            tracked, _ = kept.popitem(last=False)
            size -= tracked.size
            self._release(tracked)
        claims = {tracked: tracked.claim for tracked in kept}
        held, cap = sum(claims.values()), limits.parked_memory
        if cap is None:
            latest = next(filter(None, reversed(claims.values())), 0)
            cap = max(self._model.info.free_memory // 4, latest)
        for tracked, claim in claims.items():
            is_old = time.monotonic() - tracked.left_at > limits.parked_s
            if is_old or (claim and held > cap) or not tracked.live:
                held -= claim
                self._release(tracked)

    def close(self) -> None:
        self._is_closed = True
        for tracked in [*self._attended, *self._kept]:
            self._release(tracked)
        self._tell_all()

    def _find(self, prepared: PreparedRequest) -> TrackedRequest | None:
        # Those who sample without a seed at the same time each want a sample of their own.
        known = [*self._attended, *self._kept] if prepared.is_repeatable else self._kept
        return next((tracked for tracked in known if tracked.key == prepared.key), None)

    def _check_room(self, wanted: Sequence[Request]) -> None:
        active = sum(len(tracked.live) for tracked in self._attended)
        if active and active + len(wanted) > self.limits.most_answers:
            raise full_queue_error(active)
        held = sum(tracked.image_bytes for tracked in self._attended)
        if held and (new := wanted[0].image_bytes) and held + new > self.limits.image_bytes:
            message = f"Requests with {format_size(held)} of images are under way: try again later."
            raise ApiError(message, code="rate_limit_exceeded", status=429)

    def _cannot_fit(self, tracked: TrackedRequest) -> bool:
        """Whether a prompt was refused that has no room even without idle models and parked work.

        One that was begun is not judged, since the reading of free memory lacks what it took.
        """
        answers = tracked.answers
        if any(each.read_tokens for each in answers) or (freed := self.freeable()) is None:
            return False
        freed += sum(each.claim for each in self._kept)
        longest = max(len(each.prompt_ids) for each in answers)
        return not self._model.could_hold(longest, freed)

    def _run(self, tracked: TrackedRequest, prepared: PreparedRequest) -> None:
        live = tracked.live
        for choice, request in enumerate(prepared.requests):
            answer, generation = tracked.answers[choice], tracked.generations.get(choice)
            if generation and generation in live:
                generation.resume()
            elif not is_whole(answer):
                # Its own news may come before it is entered here, and is then seen anyway.
                on_news = partial(tracked.tell, choice)
                generation = self._model.submit(_rest(request, answer), on_news)
                tracked.generations[choice], tracked.answers[choice] = generation, generation.answer

    def _leave(self, tracked: TrackedRequest, subscriber: Subscriber) -> None:
        tracked.subscribers = tuple(each for each in tracked.subscribers if each is not subscriber)
        if tracked.subscribers:
            return
        self._attended.remove(tracked)
        if subscriber.gives_up and not tracked.is_done:
            self._release(tracked)
            return
        for generation in tracked.live:
            generation.park()
        if tracked.live:
            made = sum(len(answer.output_ids) for answer in tracked.answers)
            self.observer.inform(
                f"A client left after {made:,} tokens. Its work is parked in "
                f"{format_size(tracked.claim)}, and the same request resumes it."
            )
        errors = [answer.error for answer in tracked.answers if answer.error]
        if errors or (tracked.is_done and not subscriber.is_repeat):
            self.health.note(errors[0] if errors else None)
        if tracked.is_done and not tracked.is_counted:
            tracked.is_counted = True
            self.on_done(tracked.answers)
        # A sample that led its grammar into a dead end would do so again, if it were resumed.
        has_failed = any(isinstance(answer.error, InputError) for answer in tracked.answers)
        # An error's traceback holds a whole pass in memory.
        tracked.answers = [replace(a, error=None) if a.error else a for a in tracked.answers]
        generations = tracked.generations.items()
        tracked.generations = {n: each for n, each in generations if not each.answer.error}
        if not has_failed and (tracked.is_repeatable or not subscriber.is_served):
            tracked.left_at = time.monotonic()
            self._kept[tracked] = None
        else:
            self._release(tracked)
        self.tidy()

    def _release(self, tracked: TrackedRequest) -> None:
        """The memory comes free. The state is saved as any other, and the ids stay here."""
        for generation in tracked.live:
            generation.cancel()
        tracked.generations = {}

    def _tell_all(self) -> None:
        for tracked in list(self._attended):
            tracked.tell()


def _rest(request: Request, begun: Answer) -> Request:
    """With the seed it would make the same tokens anyway. It must, if it is to give logprobs."""
    options = request.options
    ids = list(begun.output_ids) if options.logprobs is None else []
    ids = max(ids, list(options.resume), key=len)
    seed = options.seed if begun.seed is None else begun.seed
    return replace(request, options=replace(options, resume=ids, seed=seed))
