"""`load`, and the `Model` that it gives."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from deltafin.client.decoding.greedy import Limits, decode, refuse_if_far_too_long
from deltafin.client.decoding.raw import RawParser
from deltafin.client.decoding.reply import Reply
from deltafin.client.diagnostics.machine import describe_machine
from deltafin.client.observer import Observer
from deltafin.client.session import Session
from deltafin.client.text.chat import ChatRequest
from deltafin.daemon.settings import Settings, load_settings, require_true_float32
from deltafin.tiers.catalog import Kind
from deltafin.tiers.errors import InputError
from deltafin.tiers.names import short_name
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.engine import Engine


class Model:
    """Made by `load`. Use it on the thread that loaded it, since MLX's streams are per thread."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.session.close()

    @property
    def description(self) -> dict[str, str]:
        """The machine, the back end and the memory plan, for a bug report."""
        engine = self._engine
        session, backend, allowance = engine.session, engine.backend, engine.allowance
        return describe_machine() | {
            "model": f"{session.model.family}, {format_size(session.catalog.total_bytes)}",
            "back end": f"{backend.name}, {backend.description}",
            "plan": allowance.describe(),
        }

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_new: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | None = None,
        response_format: Mapping[str, Any] | None = None,
        effort: str | None = None,
        think_budget: int | None = None,
    ) -> Reply:
        """Answers OpenAI-style messages, until the model stops or `max_new` tokens are made."""
        engine = self._engine
        if effort is None and engine.chat.thinks:
            effort = engine.session.settings.effort
        if think_budget is not None and (effort == "off" or not engine.chat.thinks):
            engine.observer.warn("There is no thinking, so the thinking budget has no effect.")
        refuse_if_far_too_long(engine, _texts(messages))
        request = ChatRequest(messages, tools, effort, tool_choice, response_format)
        prompt = engine.chat.encode(request)
        return decode(engine, prompt, engine.chat.parser(request), Limits(max_new, think_budget))

    def complete(self, prompt: str | Sequence[int], *, max_new: int | None = 256) -> Reply:
        """Continues text or token ids, with no chat format."""
        engine = self._engine
        if isinstance(prompt, str):
            refuse_if_far_too_long(engine, [prompt])
            prompt = engine.tokenizer.encode(prompt)
        try:
            if isinstance(prompt, bytes | bytearray):
                raise TypeError
            ids = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise InputError("The prompt must be text or a list of token ids.") from error
        return decode(engine, ids, RawParser(engine.tokenizer), Limits(max_new))


def load(
    model: str | Path | None = None,
    *,
    memory: int | str | None = None,
    backend: str | None = None,
    spine: str | None = None,
    prefetch: bool | None = None,
    trace: str | bool | None = None,
    trace_path: str | Path | None = None,
    home: str | Path | None = None,
    observer: Observer | None = None,
) -> Model:
    """Opens an alias, a hub repo or a folder, and starts a daemon if none runs."""
    settings = load_settings(
        model=model,
        memory=memory,
        backend=backend,
        spine=spine,
        prefetch=prefetch,
        trace=trace,
        trace_path=trace_path,
        home=home,
    )
    return load_with(settings, observer or Observer())


def load_with(settings: Settings, observer: Observer) -> Model:
    session = Session(settings, settings.origin(), observer)
    try:
        observer.inform(_describe(session))
        require_true_float32()
        # Only now, since MLX takes a second to import and a wrong name should not wait for it.
        from deltafin.client.engine import Engine

        engine = Engine(session, observer)
    except BaseException:
        session.close()
        raise
    if settings.effort not in (None, "off") and not engine.chat.thinks:
        observer.warn("This model does not think, so the effort setting has no effect.")
    return Model(engine)


def _texts(messages: object) -> Iterator[str]:
    """The messages' plain contents. The chat format refuses what is malformed."""
    for message in messages if isinstance(messages, Sequence) else ():
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
            yield content


def _describe(session: Session) -> str:
    catalog, model = session.catalog, session.model
    experts = catalog.of_kind(Kind.EXPERT)
    size = format_size(catalog.total_bytes)
    spine = sum(session.sizes[unit] for unit in model.absent_spine)
    later = format_size(model.absent_experts * session.sizes[experts[0]])
    if session.origin.is_folder:
        where = "read in place"
    elif spine:
        where = f"downloading {format_size(spine)} now, and up to {later} of experts when needed"
    elif model.absent_experts:
        local = 100 * (len(experts) - model.absent_experts) // len(experts)
        where = f"{local}% of its experts on the drive, and {later} more downloaded when needed"
    else:
        where = "all on the drive"
    return f"Model: {short_name(session.origin.name)} ({size}), {where}."
