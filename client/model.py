"""`load`, and the `Model` that it gives."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from deltafin.client.decoding.reply import Reply
from deltafin.client.decoding.request import RAW_MAX_NEW, Options, chat_request, text_request
from deltafin.client.machine import describe_machine
from deltafin.client.observer import Observer
from deltafin.client.pooling.joining import join, joined
from deltafin.client.store.announce import announce_model
from deltafin.client.store.client import StoreClient
from deltafin.client.text.chat import ChatRequest
from deltafin.daemon.settings import Settings, load_settings, require_true_float32
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.decoding.scheduler import Scheduler
    from deltafin.client.engine.engine import Engine


class Decoding(TypedDict, total=False):
    """The options that `chat` and `complete` share. Without any, decoding is greedy."""

    temperature: float
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    routes: bool
    resume: Sequence[int]


class Model:
    """Made by `load`. Use it on the thread that loaded it, since MLX's streams are per thread."""

    def __init__(self, engine: "Engine", scheduler: "Scheduler") -> None:
        self._engine = engine
        self._scheduler = scheduler

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._scheduler.close()
        finally:
            self._engine.close()

    @property
    def description(self) -> dict[str, str]:
        """The machine, the back end and the memory plan, for a bug report."""
        engine = self._engine
        store, backend, memory_plan = engine.store, engine.backend, engine.memory_plan
        return describe_machine() | {
            "model": f"{store.model.family}, {format_size(store.catalog.total_bytes)}",
            "spine": store.model.spine,
            "back end": f"{backend.name}, {backend.description}",
            "plan": memory_plan.describe(),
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
        **decoding: Unpack[Decoding],
    ) -> Reply:
        """Answers OpenAI-style messages, until the model stops or `max_new` tokens are made."""
        chat = ChatRequest(messages, tools, effort, tool_choice, response_format)
        options = Options(max_new, think_budget, **decoding)
        return Reply(self._scheduler, chat_request(self._engine, chat, options))

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_new: int | None = RAW_MAX_NEW,
        **decoding: Unpack[Decoding],
    ) -> Reply:
        """Continues text or token ids, with no chat format."""
        options = Options(max_new, **decoding)
        return Reply(self._scheduler, text_request(self._engine, prompt, options))


def load(
    model: str | Path | None = None,
    *,
    memory: int | str | None = None,
    backend: str | None = None,
    spine: str | None = None,
    draft: str | Path | None = None,
    saved_state: int | str | None = None,
    prefetch: bool | None = None,
    trace: str | bool | None = None,
    trace_path: str | Path | None = None,
    home: str | Path | None = None,
    store: str | None = None,
    observer: Observer | None = None,
) -> Model:
    """Opens an alias, a hub repo or a folder, and starts a daemon if none runs.

    With `store`, an address like `tcp://host:port`, the model is read from that host.
    Under `mlx.launch` it returns only on the first host. The others work for that one.
    """
    settings = load_settings(
        model=model,
        memory=memory,
        backend=backend,
        spine=spine,
        draft=draft,
        saved_state=saved_state,
        prefetch=prefetch,
        trace=trace,
        trace_path=trace_path,
        home=home,
        store=store,
    )
    join(lambda: settings)
    return load_with(settings, observer or Observer())


def load_with(settings: Settings, observer: Observer) -> Model:
    leading = None
    if pool := joined():
        from deltafin.client.pooling.leader import LeadingClient

        leading = LeadingClient(settings, observer, pool)
    store = leading or StoreClient(settings, settings.origin(), observer)
    try:
        announce_model(store, observer)
        if store.model.spine == "int8":
            observer.inform(
                "Spine: int8, which is lossy; --spine original selects the exact weights."
            )
        require_true_float32()
        # Only now, since MLX takes a second to import and a wrong name should not wait for it.
        from deltafin.client.decoding.scheduler import Scheduler
        from deltafin.client.engine.engine import Engine

        engine = leading.engine() if leading else Engine(store, observer)
        scheduler = Scheduler(engine)
    except BaseException:
        store.close()
        raise
    if settings.effort not in (None, "off") and not engine.chat.thinks:
        observer.warn("This model does not think, so the effort setting has no effect.")
    return Model(engine, scheduler)
