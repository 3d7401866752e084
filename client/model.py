"""`load`, and the `Model` that it gives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from deltafin.client.decoding.reply import Reply
from deltafin.client.machine import describe_machine
from deltafin.client.mlx_lm_import import import_mlx_lm
from deltafin.client.observer import Observer
from deltafin.client.pooling.joining import join, joined
from deltafin.client.requests.openai_fields import chat_spec, text_spec
from deltafin.client.requests.spec import RAW_MAX_NEW, Options, RequestSpec
from deltafin.client.store.announce import announce_model
from deltafin.client.store.client import StoreClient
from deltafin.client.text.tokenizers.files import special_tokens
from deltafin.daemon.settings import (
    Settings,
    load_settings,
    require_true_float32,
    size_command_buffers,
)
from deltafin.tiers.errors import ModelError
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import Origin, short_name
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.decoding.generation import Generation
    from deltafin.client.engine.engine import Engine
    from deltafin.client.images.files import Image
    from deltafin.client.requests.builder import Request, Warn
    from deltafin.client.requests.guides import Vocabulary
    from deltafin.client.text.tokenizers.base import Tokenizer


class Decoding(TypedDict, total=False):
    """The options that `chat` and `complete` share. Without any, decoding is greedy."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logprobs: int | None
    routes: bool
    resume: Sequence[int]


@dataclass(frozen=True)
class ModelInfo:
    name: str
    """A repo, a folder's path, or a model on another host."""
    id: str
    """Of its weights as they are computed with, so a lossy spine has another."""
    weights: str
    """Changes with anything in the store that can change a token: the above, or a repair."""
    spine: str
    folder_id: str
    """Of the checkpoint. It changes when another takes its name."""
    family: str
    context: int
    vocabulary: int
    folder: Path
    """Has its config and its tokenizer."""
    thinks: bool
    sees: bool
    """Whether it takes images."""
    free_memory: int
    """When it was loaded."""
    is_on_gpu: bool
    size: int
    """Of its weights, as the checkpoint has them."""
    cache: int
    """Its part of the daemon's cache, when it was loaded."""

    @cached_property
    def special_tokens(self) -> Mapping[str, str]:
        """Spellings, by names such as `eos_token`. Only the server needs them."""
        return special_tokens(self.folder)


class Model(AbstractContextManager["Model"]):
    """Made by `load`. Use it on the thread that loaded it, since MLX's streams are per thread."""

    def __init__(self, engine: "Engine") -> None:
        # Not at the top, since MLX takes a second to import and a wrong name should not wait.
        from deltafin.client.decoding.generation import SharedParts
        from deltafin.client.decoding.reporter import WorkReporter
        from deltafin.client.decoding.scheduler import Scheduler
        from deltafin.client.drafts.choice import choose_drafter
        from deltafin.client.requests.builder import RequestBuilder
        from deltafin.client.saved.states import open_saved

        self._engine, self._builder = engine, RequestBuilder(engine)
        store, drafter = engine.store, choose_drafter(engine)
        try:
            shared = SharedParts(engine, drafter, open_saved(engine, drafter))
        except BaseException:
            if drafter:
                drafter.close()  # It may have an engine of its own.
            raise
        self._scheduler = Scheduler(shared, WorkReporter(engine))
        self.settings, self.observer = store.settings, engine.observer
        self.info = ModelInfo(
            name=store.origin.name,
            id=store.model.id,
            weights=f"{store.model.id}.{engine.install.edition}",
            spine=store.model.spine,
            folder_id=store.folder.name,
            family=store.model.family,
            context=engine.network.context,
            vocabulary=engine.network.vocabulary,
            folder=store.folder,
            thinks=engine.chat.thinks,
            sees=self._builder.sees,
            free_memory=engine.memory_plan.plan.available,
            is_on_gpu=engine.is_on_gpu,
            size=store.catalog.total_bytes,
            cache=engine.memory_plan.plan.cache,
        )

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
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        response_format: Mapping[str, Any] | None = None,
        effort: str | None = None,
        think_budget: int | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **decoding: Unpack[Decoding],
    ) -> Reply:
        """Answers OpenAI-style messages, until the model stops or `max_new` tokens are made.

        A part `{"type": "image", "image": ...}` takes bytes, a `Path` or one of Pillow's images.
        """
        chat = {"tools": tools, "tool_choice": tool_choice, "response_format": response_format}
        limits = {"max_new": max_new, "think_budget": think_budget}
        fields = chat | limits | {"parallel_tool_calls": parallel_tool_calls, **decoding}
        spec = chat_spec(messages, effort, continue_final_message, chat_template_kwargs, **fields)
        return Reply(self._scheduler, self.prepare(spec))

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_new: int | None = RAW_MAX_NEW,
        **decoding: Unpack[Decoding],
    ) -> Reply:
        """Continues text or token ids, with no chat format."""
        return Reply(self._scheduler, self.prepare(text_spec(prompt, max_new=max_new, **decoding)))

    def score(
        self, text: str | Sequence[int], *, context: str | Sequence[int] = "", logprobs: int = 0
    ) -> Reply:
        """Makes no token. The reply's `prompt_logprobs` are those of `text`, after `context`."""
        spec = RequestSpec(
            Options(0, logprobs=logprobs), prompt=text, context=() if context is None else context
        )
        return Reply(self._scheduler, self.prepare(spec))

    # The serving interface, for the server and batches. It is not public. Any thread may use it,
    # but for `step` and `reply_to`.

    @property
    def vocabulary(self) -> "Vocabulary":
        return self._builder.vocabulary

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._engine.tokenizer

    @property
    def void(self) -> str | None:
        """Why it makes no more tokens."""
        return self._engine.store.void

    @property
    def fills_its_gpu(self) -> bool:
        """Whether it plans with all the memory of a GPU that has its own."""
        return self._engine.weights.keep is not None

    @property
    def tower_edition(self) -> str:
        """As `ModelInfo.weights`, for the vision tower and its settings. Only images need it."""
        return self._engine.vision.edition

    @property
    def size(self) -> int:
        """The most memory that closing it frees, beside the daemon's cache."""
        return self._engine.memory_plan.size

    def could_hold(self, positions: int, freed: int) -> bool:
        """Whether a context so long may fit, if others gave up `freed` bytes."""
        return self._engine.memory_plan.could_hold(positions, freed)

    def prepare(self, spec: RequestSpec, warn: "Warn | None" = None) -> "Request":
        return self._builder.build(spec, warn or self.observer.warn)

    def chat_prompt(self, spec: RequestSpec, warn: "Warn", longest: int) -> list[int]:
        return self._builder.chat_prompt(spec, warn, longest)

    def image_rows(self, image: "Image") -> int:
        """What it would add to a prompt, beside a few markers."""
        return self._engine.vision.rows(image)

    def submit(
        self, request: "Request", on_news: Callable[[], None] = lambda: None
    ) -> "Generation":
        """`on_news` is called on the generating thread whenever the answer may have grown."""
        return self._scheduler.submit(request, on_news)

    def reply_to(self, request: "Request") -> Reply:
        return Reply(self._scheduler, request)

    def limit_parallel(self, count: int) -> None:
        """The most requests that share a pass."""
        self._scheduler.most_running = count

    def step(self, wait_s: float = 0) -> bool:
        """Makes one pass. If no request wants one, it waits that long for news, and gives False."""
        return self._scheduler.step(wait_s)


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


def load_with(settings: Settings, observer: Observer, installed: Origin | None = None) -> Model:
    """`installed` takes the place of the settings' model, and its spine is never downloaded."""
    leading = None
    if pool := joined():
        from deltafin.client.pooling.leader import LeadingClient

        leading = LeadingClient(settings, observer, pool)
    store = leading or StoreClient(settings, installed or settings.origin(), observer)
    close: Callable[[], None] = store.close
    try:
        if installed and store.model.absent_spine and not is_hosted(installed.name):
            raise ModelError(
                f"It is only partly set up: run `deltafin setup {short_name(installed.name)}`."
            )
        announce_model(store, observer)
        if store.form and store.form.is_lossy:
            observer.inform(
                f"Spine: {store.form.name}, which is lossy; "
                "--spine original selects the exact weights."
            )
        require_true_float32()
        size_command_buffers(settings)
        import_mlx_lm()
        from deltafin.client.engine.engine import Engine

        engine = leading.engine() if leading else Engine(store, observer)
        close = engine.close
        model = Model(engine)
        close = model.close
        if settings.effort not in (None, "off") and not engine.chat.thinks:
            observer.warn("This model does not think, so the effort setting has no effect.")
    except BaseException:
        close()
        raise
    return model
