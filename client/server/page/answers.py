"""The answers that the server makes for the page. They go on whether or not a tab is open."""

import asyncio
import secrets
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.history import History
from deltafin.client.conversations.recorder import LOOK_EVERY_S
from deltafin.client.conversations.records import Conversation, State
from deltafin.client.requests.spec import RequestSpec, least
from deltafin.client.server.errors import ApiError, api_error, stopping_error
from deltafin.client.server.models import LoadedModel, ServedModels
from deltafin.client.server.reports import outcome_of
from deltafin.client.server.served_model import PreparedRequest, ServedModel
from deltafin.client.server.tracker import Subscriber, TrackedRequest
from deltafin.daemon.protocol.activity import Activity
from deltafin.tiers.errors import DeltafinError, StoreError

ADVICE = "continue the answer, or raise its limit in the options"


@dataclass(eq=False)
class PageAnswer:
    answering: Answering
    kept: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    """Done when the question is stored, or with the reason why it is not."""
    tracked: TrackedRequest | None = None

    @property
    def activity(self) -> Activity | None:
        generation = self.tracked.generations.get(0) if self.tracked else None
        return generation.activity if generation else None

    def stop(self) -> None:
        self.answering.lock.was_told_to_stop = True


class PageAnswers:
    """On the event loop. The disk is used from other threads."""

    def __init__(self, models: ServedModels, history: History) -> None:
        self._models, self._history, self._observer = models, history, models.observer
        self._tasks: dict[PageAnswer, asyncio.Task[None]] = {}
        self._is_closed = False

    def of(self, conversation: Conversation) -> PageAnswer | None:
        """Any thread may ask."""
        for answer in list(self._tasks):
            own = answer.answering.conversation
            if (own.id, own.revision) == (conversation.id, conversation.revision):
                return answer
        return None

    async def start(self, conversation: Conversation, begin: Callable[[Answering], object]) -> None:
        """Returns when the question is stored. `begin` asks it or resumes it."""
        answering = await asyncio.to_thread(self._begun, conversation, begin)
        if self._is_closed:
            answering.lock.release()
            raise stopping_error()
        answer = PageAnswer(answering)
        self._tasks[answer] = task = asyncio.create_task(self._attend(answer))
        task.add_done_callback(lambda _: self._tasks.pop(answer))
        await asyncio.shield(answer.kept)

    async def take_up(self) -> None:
        """Resumes what an earlier server left unfinished, the oldest question first."""
        try:
            found = await asyncio.to_thread(self._history.all)
        except StoreError as error:
            self._observer.warn(f"The page cannot show the conversations. {error}")
            return
        for each in reversed(found):
            if each.is_served and each.state == "interrupted":
                try:
                    await self.start(each, Answering.resume)
                    self._observer.inform(f"The answer in conversation {each.id} goes on.")
                except (DeltafinError, ApiError) as error:
                    self._observer.warn(f"The answer in conversation {each.id} waits. {error}")

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _begun(self, conversation: Conversation, begin: Callable[[Answering], object]) -> Answering:
        notes: list[str] = []

        def warn(text: str) -> None:
            notes.append(text)
            self._observer.warn(text)

        answering = Answering(self._history, conversation, warn)
        answering.notes = notes
        return answering.begun(begin)

    async def _attend(self, answer: PageAnswer) -> None:
        answering, work = answer.answering, asyncio.create_task(self._make(answer))
        with answering:
            while not work.done():
                await asyncio.wait([work], timeout=LOOK_EVERY_S)
                if answer.kept.done() and (self._is_closed or answering.lock.is_stop_asked):
                    work.cancel()
            error = None if work.cancelled() else work.exception()
            if error and not isinstance(error, DeltafinError | ApiError):
                self._observer.warn("".join(traceback.format_exception(error)))
            if error and not answer.kept.done():
                answer.kept.set_exception(api_error(error))
                return
            state: State = "failed" if error else "stopped"
            if not (error or answering.lock.is_stop_asked):
                state = "interrupted"
            failure = str(api_error(error)) if error else None
            try:
                await asyncio.to_thread(answering.end, state, failure)
            except StoreError as lost:
                self._observer.warn(f"The end of an answer is not stored. {lost}")
        is_whole = answer.tracked and answer.tracked.is_done
        outcome = answer.tracked and is_whole and outcome_of(answer.tracked.answers, False)
        told = outcome or failure or f"{state}."
        self._observer.inform(f"Conversation {answering.conversation.id}: {told}")

    async def _make(self, answer: PageAnswer) -> None:
        model = await self._models.find(answer.answering.conversation.terms.model)
        if not model.is_loaded:
            home = self._models.settings.home
            await asyncio.to_thread(answer.answering.check_images, home, lambda: model.source)
            await self._keep(answer)  # A load can take longer than a phone stays awake.
        async with self._models.using(model.source) as loaded:
            served = loaded.served
            build = partial(answer.answering.request, served.model, fitted=partial(_fitted, served))
            request = replace(await asyncio.to_thread(build), advice=ADVICE)
            await self._keep(answer)
            key = secrets.token_bytes(16)  # No other request may join it, and so hold off its stop.
            await self._wait_for(answer, loaded, PreparedRequest(key, [request], 1, False))

    async def _keep(self, answer: PageAnswer) -> None:
        if not answer.kept.done():
            await asyncio.to_thread(answer.answering.keep, is_served=True)
            answer.kept.set_result(None)

    async def _wait_for(
        self, answer: PageAnswer, loaded: LoadedModel, prepared: PreparedRequest
    ) -> None:
        subscriber = Subscriber(wants_tokens=False, is_served=True, gives_up=True)
        with loaded.tracker.attending(prepared, subscriber) as tracked:
            answer.tracked = tracked
            answer.answering.record(lambda: tracked.answers[0], answer.stop)
            while not tracked.is_done:
                if failure := loaded.tracker.failure(tracked, prepared):
                    raise failure
                await subscriber.news.wait()
                subscriber.news.clear()


def _fitted(served: ServedModel, spec: RequestSpec) -> RequestSpec:
    """An answer that has reached the server's limit of tokens gets as many again."""
    fitted, made = served.fitted(spec), len(spec.options.resume)
    if not (most := fitted.options.max_new) or most > made:
        return fitted
    options = replace(fitted.options, max_new=least(spec.options.max_new, made + most))
    return replace(fitted, options=options)
