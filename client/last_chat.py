"""The conversation that `deltafin chat` holds, kept on the disk so that it can be continued."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

import msgspec

from deltafin.client.saved.files import prepare_folder
from deltafin.client.saved.prompt_folders import delete, prompt_folders
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import NewerFormatError, sweep
from deltafin.tiers.system.records import read_record, write_record

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply
    from deltafin.client.model import Model

VERSION = 1
NAME = "last-chat.json"
WRITE_EVERY_S = 2.0

Message = dict[str, str]


class Unfinished(msgspec.Struct):
    """The answer to the last user message, as far as it came."""

    output_ids: list[int]
    max_new: int | None
    seed: int | None


class ChatRecord(msgspec.Struct):
    version: int = VERSION
    model: str = ""
    model_id: str = ""
    """It changes when another checkpoint takes the model's name."""
    system: str | None = None
    messages: list[Message] = msgspec.field(default_factory=list)
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    """Those of `Model.chat` that were given, but for `max_new` and `logprobs`."""
    effort: str | None = None
    spine: str | None = None
    """Set where the exact weights were asked for."""
    unfinished: Unfinished | None = None
    weights: str = ""
    """Those that made it. The first release did not say."""


def read_last_chat(settings: Settings) -> ChatRecord:
    if settings.saved_state == 0:
        raise InputError("There is nothing to continue while saved_state is off: turn it on.")
    try:
        return read_record(settings.home.states / NAME, ChatRecord, VERSION)
    except FileNotFoundError:
        raise InputError("There is no conversation to continue: leave out --continue.") from None


def forget_all(home: Home) -> int:
    """Deletes all saved state and checkpoints and the last conversation, and gives their bytes."""
    size = sum(map(delete, prompt_folders(home.states)))
    for path in [*home.states.glob("*.state*"), *home.states.glob(f"{NAME}*")]:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
            path.unlink()
    return size


def last_chat_is_with(home: Home, model: str) -> bool:
    try:
        return read_record(home.states / NAME, ChatRecord, VERSION).model == model
    except (FileNotFoundError, NotADirectoryError, StoreError):
        return False


def forget_chat_with(home: Home, model: str) -> None:
    sweep(home.states, NAME)
    if last_chat_is_with(home, model):
        (home.states / NAME).unlink()


def _terms(record: ChatRecord) -> tuple[str | None, ...]:
    return record.model_id, record.system, record.effort


class Chat:
    def __init__(
        self, model: "Model", past: ChatRecord, system: str | None, options: dict[str, Any]
    ) -> None:
        """`system` and `options` replace those of the past."""
        self._model, settings = model, model.settings
        self._path = None if settings.saved_state == 0 else settings.home.states / NAME
        self._max_new = options.pop("max_new", None)
        self._logprobs = options.pop("logprobs", None)
        self._reply: Reply | None = None
        self._due = 0.0
        self._record = record = msgspec.structs.replace(
            past,
            model=model.info.name,
            model_id=model.info.folder_id,
            weights=model.info.weights,
            system=past.system if system is None else system,
            options=past.options | options,
            effort=settings.effort,
            spine="original" if settings.spine == "original" else None,
        )
        if record.unfinished and _terms(record) != _terms(past):
            record.unfinished.output_ids = []  # They answer another prompt.
        elif record.unfinished and past.weights not in ("", record.weights):
            record.unfinished.output_ids = []
            model.observer.warn("Other weights began the unfinished answer, so it starts again.")
        if record.unfinished and "seed" in options:
            record.unfinished.seed = options["seed"]
        if self._path:
            try:
                read_record(self._path, ChatRecord, VERSION)
            except NewerFormatError as error:
                self._give_up(str(error))
            except (OSError, StoreError):
                pass  # A damaged one is replaced, as any other would be.

    @property
    def is_unfinished(self) -> bool:
        return self._record.unfinished is not None

    @property
    def questions(self) -> list[str]:
        return [each["content"] for each in self._record.messages if each["role"] == "user"]

    def ask(self, text: str) -> "Reply":
        """A turn that gave nothing leaves no trace in the conversation."""
        past = self._record.messages
        past = past[:-1] if past and past[-1]["role"] == "user" else past
        start = Unfinished([], self._max_new, self._record.options.get("seed"))
        return self._answer([*past, {"role": "user", "content": text}], start)

    def go_on(self) -> "Reply":
        """The unfinished answer, which is given from its beginning."""
        messages, start = self._record.messages, self._record.unfinished
        assert start
        if self._max_new is not None:
            start.max_new = len(start.output_ids) + self._max_new
        return self._answer(messages[: -1 if messages[-1]["role"] == "assistant" else None], start)

    def note(self, is_last: bool) -> None:
        """Takes in the answer as far as it has come. Even a kill then loses only seconds."""
        reply, record = self._reply, self._record
        if not reply or not record.unfinished or (time.monotonic() < self._due and not is_last):
            return
        if record.messages[-1]["role"] == "assistant":
            record.messages.pop()
        if reply.text or reply.reasoning:
            reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            record.messages.append({"role": "assistant", "content": reply.text} | reasoning)
        limit = None if reply.finish_reason == "length" else record.unfinished.max_new
        record.unfinished = Unfinished(list(reply.output_ids), limit, reply.seed)
        if reply.finish_reason == "stop":
            record.unfinished = None
        self._write()

    def clear(self) -> None:
        self._reply, self._record.messages, self._record.unfinished = None, [], None
        self._write()

    def _answer(self, messages: list[Message], start: Unfinished) -> "Reply":
        record = self._record
        opening = [] if record.system is None else [{"role": "system", "content": record.system}]
        options: dict[str, Any] = record.options | {"seed": start.seed, "logprobs": self._logprobs}
        options |= {"max_new": start.max_new, "resume": start.output_ids}
        self._reply = reply = self._model.chat(opening + messages, **options)
        record.messages, record.unfinished, self._due = messages, start, 0.0
        self.note(is_last=False)
        return reply

    def _write(self) -> None:
        self._due = time.monotonic() + WRITE_EVERY_S
        if self._path:
            try:
                prepare_folder(self._path.parent)
                write_record(self._path, self._record)
            except OSError as error:
                self._give_up(f"Cannot write {self._path} ({error.strerror}).")
            except StoreError as error:
                self._give_up(str(error))

    def _give_up(self, why: str) -> None:
        self._path = None
        self._model.observer.warn(f"This conversation is not kept for --continue. {why}")
