"""The server's models: each is loaded when a request names it, and unloaded when it is idle.

But for its start and its end, all of it runs on the event loop.
"""

import asyncio
import contextlib
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from deltafin.client.control.launch import ask_daemon
from deltafin.client.decoding.answer import Answer
from deltafin.client.mlx_lock import MlxLock
from deltafin.client.model import load_with
from deltafin.client.observer import Observer
from deltafin.client.pooling.joining import joined
from deltafin.client.server import listing
from deltafin.client.server.errors import ApiError, full_queue_error, stopping_error
from deltafin.client.server.health import WAIT_S, daemon_problem
from deltafin.client.server.limits import Limits
from deltafin.client.server.listing import ListedModel
from deltafin.client.server.model_thread import ModelThread
from deltafin.client.server.served_model import ServedModel
from deltafin.client.server.tracker import FIGURES, RequestTracker
from deltafin.daemon.settings import Settings, require_true_float32, size_command_buffers
from deltafin.tiers.errors import BudgetError, DeltafinError, ModelError
from deltafin.tiers.installed.names import InstalledModel, installed_models
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import Origin
from deltafin.tiers.sizes import format_duration


@dataclass(frozen=True)
class LoadedModel:
    served: ServedModel
    tracker: RequestTracker


@dataclass(eq=False)
class _Entry:
    """A model that has been asked for."""

    listed: ListedModel
    loaded: LoadedModel | None = None
    thread: ModelThread | None = None
    """Of its latest load."""
    loading: "asyncio.Task[None] | None" = None
    users: int = 0
    used_at: float = 0.0

    @property
    def is_idle(self) -> bool:
        return bool(self.loaded and not self.users and not self.loaded.tracker.has_work)


class ServedModels:
    def __init__(self, settings: Settings, limits: Limits, observer: Observer) -> None:
        """Returns when the default model is loaded, or raises as `load` does."""
        self.settings, self.limits, self.observer = settings, limits, observer
        self.on_done: Callable[[Sequence[Answer]], None] = lambda _: None
        """As a tracker's, for all models."""
        require_true_float32()
        size_command_buffers(settings)
        self._mlx = MlxLock()
        self._one_load = asyncio.Lock()
        self._unloading: set[asyncio.Task[None]] = set()
        self._is_closed = False
        thread = ModelThread(partial(load_with, settings, observer), self._mlx, observer)
        thread.loaded.result()
        source = thread.model.info.name
        self.default_name = listing.served_name(source)
        self._default = _Entry(ListedModel(self.default_name, source), thread=thread)
        self._entries = {source: self._default}
        self._holds_one = thread.model.fills_its_gpu
        self._begin_serving(self._default, thread)

    async def listed(self) -> list[ListedModel]:
        return await self._listing(await self._installed())

    async def find(self, name: str | None) -> ListedModel:
        """By a name from the list or a `source`. Without one it is the default."""
        if listing.is_default_name(name, self._default.listed.source):
            return self._as_known(self._default.listed)  # Whatever state the home is in.
        installed = await self._installed()
        models = await self._listing(installed)
        if not (found := listing.named(name, models, installed)):
            raise listing.not_found(name, models)
        return found

    @contextlib.asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[LoadedModel]:
        """Loads the model if need be. It stays loaded in the block."""
        found = await self.find(name)
        entry = self._entries.setdefault(found.source, _Entry(found))
        if await self._has_changed(entry) and entry.is_idle:
            self._unload(entry, "its folder has changed")
        if not entry.loaded and entry.users >= self.limits.most_answers:
            raise full_queue_error(entry.users)
        entry.users += 1
        try:
            if not entry.loaded:
                if not entry.loading:
                    entry.listed = found
                    entry.loading = asyncio.create_task(self._load(entry))
                    # Its failure is in the log, even if nobody waits for it any more.
                    entry.loading.add_done_callback(lambda it: it.cancelled() or it.exception())
                await asyncio.shield(entry.loading)
            assert entry.loaded
            yield entry.loaded
        finally:
            entry.users -= 1
            entry.used_at = time.monotonic()

    @property
    def loaded(self) -> list[LoadedModel]:
        """For a look. Only `using` keeps one loaded."""
        return [entry.loaded for entry in self._entries.values() if entry.loaded]

    def figures(self) -> dict[str, int]:
        """A request that waits for its model counts as queued."""
        each = [loaded.tracker.figures() for loaded in self.loaded]
        figures = {name: sum(one[name] for one in each) for name in FIGURES}
        figures["queued"] += sum(it.users for it in self._entries.values() if not it.loaded)
        return figures

    async def problem(self) -> ApiError | None:
        """Of the server and its default model. Another model's is no reason for a restart."""
        if self._is_closed:
            return stopping_error()
        if self._default.loaded:
            async with self.using(None) as default:
                if problem := default.tracker.problem or await default.tracker.health.problem():
                    return problem
        figures = self.figures()
        is_busy = figures["running"] or figures["queued"]
        return await daemon_problem(self.settings.home) if is_busy else None

    def tidy(self) -> None:
        """Call it now and then."""
        now = time.monotonic()
        for entry in self._entries.values():
            if not entry.loaded or self._is_closed:
                continue
            tracker, is_other = entry.loaded.tracker, entry is not self._default
            tracker.tidy()
            if is_other and tracker.problem and not entry.users:
                self._unload(entry, "it cannot answer, and the next request loads it anew")
            elif not entry.is_idle:
                entry.used_at = now
            elif is_other and now - entry.used_at > self.limits.idle_s:
                self._unload(entry, f"it was idle for {format_duration(self.limits.idle_s)}")

    def stop(self) -> None:
        """Everybody who waits gets an error."""
        self._is_closed = True
        for entry in self._entries.values():
            if entry.loaded:
                entry.loaded.tracker.close()
            elif entry.thread:
                entry.thread.stop()

    def close(self) -> None:
        """After the event loop has ended. Unfinished work is saved."""
        self.stop()
        threads = [entry.thread for entry in self._entries.values() if entry.thread]
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.close()

    async def _installed(self) -> list[InstalledModel]:
        if joined():
            return []  # The pool's other hosts work for one model.
        return await asyncio.to_thread(installed_models, self.settings.home)

    async def _listing(self, installed: Sequence[InstalledModel]) -> list[ListedModel]:
        models = await asyncio.to_thread(listing.listing, self._default.listed.source, installed)
        return [self._as_known(model) for model in models]

    def _as_known(self, model: ListedModel) -> ListedModel:
        entry = self._entries.get(model.source)
        if not entry or entry.listed.thinks is None:
            return model
        return replace(entry.listed, name=model.name, is_loaded=bool(entry.loaded))

    async def _has_changed(self, entry: _Entry) -> bool:
        """It would then fail for as long as a client retries. Only a failure makes it look."""
        loaded = entry.loaded
        if not (loaded and loaded.tracker.health.is_in_doubt) or entry is self._default:
            return False
        registry = Registry(self.settings.home.models)
        current = await asyncio.to_thread(registry.find, entry.listed.source)
        is_same = current and current.id == loaded.served.model.info.folder_id
        return not is_same and entry.loaded is loaded

    async def _load(self, entry: _Entry) -> None:
        name = entry.listed.name
        try:
            async with self._one_load:
                await self._load_with_room(entry)
        except ApiError:
            raise
        except Exception as error:
            why = str(error)
            if not isinstance(error, DeltafinError):
                self.observer.warn(traceback.format_exc())
                why = f"Deltafin has a bug ({type(error).__name__}): please report it."
            self.observer.warn(message := f"{name} cannot be loaded. {why}")
            code = "out_of_memory" if isinstance(error, BudgetError) else "model_unavailable"
            raise ApiError(message, "model", code, 503) from None
        finally:
            entry.loading = None

    async def _load_with_room(self, entry: _Entry) -> None:
        # The GPU's memory goes to one model's weights, so there a second is not even tried.
        while self._holds_one and self.loaded:
            await self._make_room(entry, BudgetError("The GPU holds one model at a time."))
        while not entry.loaded:
            try:
                await self._load_once(entry)
            except BudgetError as error:
                await self._make_room(entry, error)

    async def _load_once(self, entry: _Entry) -> None:
        if self._unloading:
            await asyncio.wait(self._unloading)
        name, source = entry.listed.name, entry.listed.source
        # It may have been removed since it was named, and opening it would then install it.
        if not is_hosted(source) and source not in [it.source for it in await self._installed()]:
            raise ModelError("It is no longer installed: install it again, or name another.")
        if self._is_closed:
            raise stopping_error()
        self.observer.inform(f"Loading {name}, since a request names it.")
        settings = replace(self.settings, warnings=())
        if entry is not self._default:
            settings = listing.settings_for_other(settings, source)
        load = partial(load_with, settings, self.observer, installed=Origin(source))
        thread = entry.thread = ModelThread(load, self._mlx, self.observer)
        await asyncio.wrap_future(thread.loaded)
        if self._is_closed:
            raise stopping_error()
        self._begin_serving(entry, thread)

    def _begin_serving(self, entry: _Entry, thread: ModelThread) -> None:
        served = ServedModel(thread.model, entry.listed.name, self.limits.think_budget)
        tracker, info = RequestTracker(thread, self.limits), thread.model.info
        tracker.on_done = lambda answers: self.on_done(answers)
        tracker.make_room = partial(self._unload_for, entry)
        tracker.freeable = partial(self._freeable_for, entry)
        entry.listed = replace(entry.listed, thinks=info.thinks, context=info.context)
        entry.loaded, entry.used_at = LoadedModel(served, tracker), time.monotonic()

    async def _make_room(self, entry: _Entry, lack: BudgetError) -> None:
        if unloading := self._unload_for(entry):
            await asyncio.wait([unloading])
        elif busy := " and ".join(loaded.served.name for loaded in self.loaded):
            raise BudgetError(
                f"There is no room beside {busy}, whose running or parked work comes first: try "
                f"again when that is done. {lack}"
            )
        else:
            raise lack

    def _unload_for(self, needy: _Entry) -> "asyncio.Task[None] | None":
        """The model that has been idle longest, and the default last. None if there is none."""
        if self._unloading:
            return next(iter(self._unloading))
        if not (idle := self._idle_beside(needy)) or self._is_closed:
            return None
        entry = min(idle, key=lambda entry: (entry is self._default, entry.used_at))
        return self._unload(entry, f"{needy.listed.name} needs its memory")

    def _freeable_for(self, needy: _Entry) -> int | None:
        if self._unloading:
            return None
        return sum(it.loaded.served.model.size for it in self._idle_beside(needy) if it.loaded)

    def _idle_beside(self, needy: _Entry) -> list[_Entry]:
        return [entry for entry in self._entries.values() if entry.is_idle and entry is not needy]

    def _unload(self, entry: _Entry, why: str) -> "asyncio.Task[None]":
        assert entry.loaded and entry.thread
        self.observer.inform(f"Unloading {entry.listed.name}, since {why}.")
        entry.loaded.tracker.close()
        entry.loaded = None
        task = asyncio.create_task(asyncio.to_thread(self._free, entry.thread))
        self._unloading.add(task)
        task.add_done_callback(self._unloading.discard)
        return task

    def _free(self, thread: ModelThread) -> None:
        thread.close()
        # A daemon that is asked for its status first drops the reserves of clients that are gone.
        with contextlib.suppress(DeltafinError):
            ask_daemon(self.settings.home, WAIT_S)
