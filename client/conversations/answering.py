"""One answer in the making: it holds the conversation's lock, and is stored as it grows."""

import contextlib
import shlex
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import replace as with_fields
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from deltafin.client.conversations.attachments import images_in, with_rows
from deltafin.client.conversations.history import ConflictError, History
from deltafin.client.conversations.image_costs import rows_before_loading
from deltafin.client.conversations.locks import AnswerLock
from deltafin.client.conversations.progress import label_of
from deltafin.client.conversations.recorder import TurnRecorder
from deltafin.client.conversations.records import (
    Attachment,
    Conversation,
    State,
    Terms,
    Turn,
    title_of,
)
from deltafin.client.conversations.transcript import is_in_prompts, messages_of, question_of
from deltafin.tiers.errors import DeltafinError, InputError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import short_name

if TYPE_CHECKING:
    from deltafin.client.decoding.answer import Answer
    from deltafin.client.decoding.reply import Reply
    from deltafin.client.model import Model, ModelInfo
    from deltafin.client.requests.builder import Request
    from deltafin.client.requests.spec import RequestSpec

_STATES: dict[str | None, State] = {"stop": "done", "length": "length", "interrupt": "stopped"}


class Answering(contextlib.AbstractContextManager["Answering"]):
    """In order: `ask` or `resume`, then `request` and `keep` in either order, `record`, `end`."""

    def __init__(
        self,
        history: History,
        conversation: Conversation,
        warn: Callable[[str], None],
        may_go_unkept: bool = False,
        lock: AnswerLock | None = None,
    ) -> None:
        """Reads the conversation anew. One that somebody watches `may_go_unkept` on a bad disk."""
        self.history, self.conversation, self._warn = history, conversation, warn
        self._may_go_unkept = may_go_unkept
        self._past: list[Turn] = []
        self._begun = Turn()
        self.notes: list[str] = []
        self._further: int | None = None
        self._answer: Callable[[], Answer | Reply] | None = None
        self._is_kept = False
        self.lock = lock or self._take_lock()
        self._recorder = TurnRecorder(self.lock, lambda: self.turn, self._update, warn)
        if conversation.revision:
            with self._releasing_on_failure():
                self.conversation, self._past = history.read(conversation.id)
        self._is_new = not self._past
        if self.conversation.is_damaged:
            warn("The conversation's model, system message and options were damaged, and are lost.")

    def __exit__(self, *_: object) -> None:
        self._recorder.close()
        self.lock.release()
        self._past = []  # A server may hold its request for long, and this with it.

    @property
    def turn(self) -> Turn:
        """As far as it has come. Any thread may ask."""
        begun = replace(self._begun, notes=tuple(self.notes))
        if not self._answer:
            return begun
        answer = self._answer()
        ids = tuple(answer.output_ids)
        if len(ids) < len(begun.output_ids) and answer.finish_reason != "stop":
            return begun
        seconds = begun.seconds + answer.stats.prefill_s + answer.stats.decode_s
        made = replace(begun, text=answer.text, reasoning=answer.reasoning, seed=answer.seed)
        return replace(made, output_ids=ids, tokens=len(ids), seconds=seconds)

    def begun(self, begin: Callable[["Answering"], object]) -> Self:
        """`begin` asks or resumes. If it raises, the lock is released."""
        with self._releasing_on_failure():
            begin(self)
        return self

    def ask(
        self,
        terms: Terms,
        question: str | None,
        files: tuple[Attachment, ...] | None,
        max_new: int | None,
        position: int | None = None,
        dropped: Container[int] = (),
    ) -> Self:
        """At a `position`, it replaces that turn and all later ones.

        None keeps what that had, but for the files whose numbers are `dropped`.
        """
        position = len(self._past) if position is None else position
        old = self._past[position] if position < len(self._past) else Turn()
        if old.is_damaged and None in (question, files):
            raise InputError("That question was damaged on the disk: ask it again.")
        question = old.question if question is None else question
        if files is None:
            files = tuple(file for number, file in enumerate(old.files) if number not in dropped)
        if not (question.strip() or files):
            raise InputError("The question is empty: type one.")
        del self._past[position:]
        seed = terms.options.get("seed")
        self._begin(terms, Turn(question, files, time.time(), max_new=max_new, seed=seed))
        return self

    def resume(
        self,
        terms: Terms | None = None,
        max_new: int | None = None,
        think_budget: int | None = None,
    ) -> Self:
        """The unfinished last answer. `max_new` counts the further tokens.

        Neither limit holds for later turns. A negative `think_budget` removes the answer's own.
        """
        if not self._past or self._past[-1].state == "done":
            raise ConflictError("The last answer is complete: give a prompt to go on from it.")
        turn, old = self._past.pop(), self.conversation.terms
        if turn.is_damaged:
            raise InputError("The last question was damaged on the disk: ask it again.")
        terms = terms or old
        if turn.output_ids and terms.system != old.system:
            self._warn("Another system message began the unfinished answer, so it starts again.")
            turn = _emptied(turn)
        if terms.options.get("seed") != old.options.get("seed"):
            turn = replace(turn, seed=terms.options.get("seed"))
        if max_new is not None:
            turn = replace(turn, max_new=len(turn.output_ids) + max_new)
        if think_budget is not None:
            turn = replace(turn, think_budget=think_budget if think_budget >= 0 else None)
        self._further = max_new
        self._begin(terms, replace(turn, state="running", error=None))
        return self

    def check_images(self, home: Home, source: Callable[[], str]) -> None:
        """Before the model of that `source` is loaded. It raises if that cannot see them."""
        images = images_in(self._begun.files)
        if images and (rows := rows_before_loading(home, source(), images)):
            self._note_rows(rows)

    def request(
        self,
        model: "Model",
        logprobs: int | None = None,
        fitted: "Callable[[RequestSpec], RequestSpec]" = lambda spec: spec,
    ) -> "Request":
        """Raises if the model cannot take it."""
        from deltafin.client.requests.openai_fields import chat_spec

        self._note_rows([model.image_rows(image) for image in images_in(self._begun.files)])
        turn, info, terms = self._begun, model.info, self.conversation.terms
        # Without one, the model falls back on the setting of whichever process has loaded it.
        terms = replace(terms, model=info.name, effort=terms.effort or model.settings.effort)
        is_other = turn.model_id != info.folder_id or turn.weights not in ("", info.weights)
        if turn.output_ids and (is_other or (info.thinks and turn.effort != terms.effort)):
            cause = "Other weights" if is_other else "Another effort"
            self._warn(f"{cause} began the unfinished answer, so it starts again.")
            turn = replace(_emptied(turn), max_new=self._further or turn.max_new)
        if damaged := sum(each.is_damaged for each in self._past):
            self._warn(f"{damaged} of the turns were damaged on the disk, and are left out.")
        own = {"seed": turn.seed, "max_new": turn.max_new, "resume": list(turn.output_ids)}
        own |= {} if turn.think_budget is None else {"think_budget": turn.think_budget}
        options: dict[str, Any] = terms.options | own | {"logprobs": logprobs}
        messages = messages_of(terms.system, self._past_for(info), _as_it_is)
        messages.append(question_of(turn, _as_it_is))
        spec = chat_spec(messages, terms.effort if info.thinks else None, **options)
        request = model.prepare(fitted(spec), self._warn)
        turn = replace(turn, model=info.name, model_id=info.folder_id, weights=info.weights)
        self._begun = replace(turn, effort=terms.effort)
        self.conversation = replace(self.conversation, terms=terms)
        return with_fields(request, label=label_of(self.conversation), may_be_saved=self._exists)

    def keep(self, **marks: bool) -> None:
        """Stores the question, unless its conversation has been deleted meanwhile.

        `marks` are the conversation's `is_unseen` and `is_served`.
        """
        self.conversation = replace(self.conversation, **marks)
        try:
            self.history.save(self.conversation, [self.turn], may_add=self._is_new)
        except StoreError as error:
            self._do_without_disk(error, self.turn)
        self._is_kept, self._is_new = True, False

    def record(self, answer: Callable[[], "Answer | Reply"], stop: Callable[[], object]) -> None:
        """Stores it as it grows, and calls `stop` if another process asks for that."""
        self._answer = answer
        self._recorder.start(self._begun.tokens, stop)

    def start(self, model: "Model", logprobs: int | None = None) -> "Reply":
        """`request`, `keep` and `record`, for a process that reads the reply itself."""
        reply = model.reply_to(self.request(model, logprobs))
        self.keep()
        self.record(lambda: reply, reply.close)
        return reply

    @contextlib.contextmanager
    def ending(self, cut_as: State, is_unseen: Callable[[], bool]) -> Iterator[None]:
        """Calls `end` after the block. An answer that is neither whole nor failed is `cut_as`."""
        failure = None
        try:
            yield
        except DeltafinError as error:
            failure = str(error)
            raise
        finally:
            self.end("failed" if failure else cut_as, failure, is_unseen=is_unseen())

    def end(self, state: State | None = None, error: str | None = None, **marks: bool) -> None:
        """An answer that is whole ends so, whatever `state` says."""
        from deltafin.client.decoding.reply import result_of

        self._recorder.close()
        if not self._is_kept:
            return
        answer, turn = self._answer and self._answer(), self.turn
        own = _STATES.get(answer.finish_reason if answer else None, "stopped")
        turn = replace(turn, state=state or own, error=error) if own == "stopped" else turn
        if own == "done":
            turn = replace(turn, state=own, output_ids=())
        elif own == "length":
            turn = replace(turn, state=own, max_new=None)
        try:
            self._update(turn, result_of(answer) if answer else None, **marks)
        except StoreError as failure:
            self._do_without_disk(failure, turn)
        self._is_kept = False

    @contextlib.contextmanager
    def _releasing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.lock.release()
            raise

    def _note_rows(self, rows: list[int]) -> None:
        self._begun = replace(self._begun, files=with_rows(self._begun.files, rows))

    def _past_for(self, info: "ModelInfo") -> list[Turn]:
        """Without the images that this model cannot be shown. They stay in the conversation."""
        past = list(filter(is_in_prompts, self._past))
        files = [file for turn in (*past, self._begun) for file in turn.files if file.image]
        if not info.sees and files:
            self._warn(f"{short_name(info.name)} cannot see, so the earlier images are left out.")
            return [replace(t, files=tuple(replace(f, data=b"") for f in t.files)) for t in past]
        for name in dict.fromkeys(file.name for file in files if not file.data):
            self._warn(f"{name} was damaged on the disk, and is left out: attach it again.")
        return past

    def _exists(self) -> bool:
        """It is asked only after `keep`. What `forget` has deleted must leave no state behind."""
        with contextlib.suppress(StoreError):
            return self.history.find(self.conversation.id) is not None
        return True

    def _take_lock(self) -> AnswerLock:
        conversation = self.conversation
        try:
            lock = self.history.locks.take(conversation.id)
        except StoreError:
            if not self._may_go_unkept:
                raise
            return AnswerLock(None, lambda: None)
        if lock:
            return lock
        name = shlex.quote(conversation.name)
        raise ConflictError(
            f"The last answer is still being made: follow it with `deltafin chat --name {name}`, "
            f"or end it with `deltafin chats stop {name}`."
        )

    def _begin(self, terms: Terms, turn: Turn) -> None:
        self._begun, old = replace(turn, model=turn.model or terms.model), self.conversation
        self.conversation = Conversation(
            id=old.id,
            given_name=old.given_name,
            title=title_of(self._past[0] if self._past else turn),
            terms=terms,
            turns=len(self._past) + 1,
            asked_at=time.time(),
            revision=old.revision + 1,
            state="running",
        )

    def _update(self, turn: Turn, result: dict[str, Any] | None = None, **marks: bool) -> bool:
        conversation = self.conversation
        return self.history.update(conversation.id, turn, result, terms=conversation.terms, **marks)

    def _do_without_disk(self, error: StoreError, turn: Turn) -> None:
        if not self._may_go_unkept:
            raise error
        self._warn(f"This conversation is not kept from here on. {error}")
        self.history = History(None)
        self.history.save(replace(self.conversation, state=turn.state), [*self._past, turn])


def _as_it_is(image: object) -> object:
    """It was checked when it was attached, so no later turn decodes it for that."""
    return image


def _emptied(turn: Turn) -> Turn:
    return replace(turn, text="", reasoning="", output_ids=(), tokens=0, seconds=0.0)
