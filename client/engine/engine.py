"""A model that is ready to run: builds it from the store, and makes passes over it."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

import mlx.core as mx

from deltafin.client.arrays import Array
from deltafin.client.blocks.routers import Routers
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.engine.description import ModelFiles
from deltafin.client.engine.head import checked
from deltafin.client.engine.long_step import LongStep, StepCancelled, sweep_long
from deltafin.client.engine.memory_plan import MemoryPlan
from deltafin.client.engine.sweep import Pace, SequenceStep, sweep
from deltafin.client.engine.vision import Vision
from deltafin.client.kernels.choice import Buffers, choose_backend
from deltafin.client.kernels.conversions import to_mlx
from deltafin.client.kernels.formats import varieties
from deltafin.client.observer import Observer
from deltafin.client.profile import Phase, Profile
from deltafin.client.store.client import StoreClient
from deltafin.client.weights.matrices import formats_of, matrices_of
from deltafin.client.weights.weights import Weights
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.install import Install, InstallRecord
from deltafin.tiers.installed.tower import has_tower
from deltafin.tiers.sizes import format_size


class Engine:
    def __init__(self, store: StoreClient, observer: Observer) -> None:
        self.store = store
        self.observer = observer
        self._passing = threading.Lock()
        files = ModelFiles(store.folder, store.settings.family == "generic")
        family, config = files.family, files.config
        self.has_tower = has_tower(config)
        # The generic family keeps its state in another form than a tuned one.
        self._config_text = repr(config) + family.note
        if family.note:
            observer.inform(f"Family: {family.note}.")
        self.tokenizer, self.chat, self.stop_ids = files.tokenizer, files.chat, files.stop_ids

        matrices = matrices_of(store.catalog, store.owned)
        is_packed = store.packs and bool(store.packing.sizes.any())
        formats = formats_of(store.catalog, matrices, is_packed)
        choice = choose_backend(store.settings.backend, observer, varieties(formats, config))
        self.backend = backend = choice.backend
        self.is_on_gpu = backend.device == mx.gpu
        observer.inform(f"Back end: {backend.name}, {backend.description} ({choice.reason}).")
        if choice.maps_writable:
            store.map_writable()
        self.weights = Weights(store, matrices, choice)
        store.meter.busy_s = backend.busy_s
        self.runtime = Runtime(self.weights, backend)
        with mx.stream(backend.device):
            stock = files.stock()
            needs = files.needs(stock, store.catalog, formats, backend)
            if store.model.absent_spine:
                files.check(store.catalog)  # Building the model would tell, after the download.
            self.memory_plan = MemoryPlan(
                store, needs, choice.working_set, observer, self.weights.keep
            )
            observer.inform(f"Memory: {self.memory_plan.describe()}.")
            self._buffers = Buffers(choice, store.settings, observer)
            self._fetch_spine()
            self.network = family.build(stock, self._resident(), self.runtime)
        for limit in self.network.limits:
            observer.inform(limit)
        self.vision = Vision(store, backend, config, observer)
        mx.clear_cache()
        self.memory_plan.settle()

    @property
    def install(self) -> InstallRecord:
        return Install(self.store.folder).record

    @property
    def environment(self) -> list[str]:
        """Each host's config, back end and versions, which must match to reuse saved state."""
        found = [self._config_text, self.backend.name, self.backend.description]
        found += [version(package) for package in ("deltafin", "mlx", "mlx-lm")]
        found += [str(self.install.mends)]
        return found + self.runtime.products.environments

    def run(
        self, steps: Sequence[SequenceStep], profile: Profile, pace: Pace | None = None
    ) -> None:
        """One pass. A step that leaves it, or is in it when it fails, can go on in another."""
        self._buffers.keep_freed(len(steps) * self.memory_plan.footprint.state)
        is_prompt = any(len(step.ids) > step.scored for step in steps)
        with contextlib.suppress(StepCancelled), self.reading(profile, is_prompt):
            if len(steps) == 1 and isinstance(steps[0], LongStep):
                sweep_long(self.network, self.runtime, steps[0], pace or Pace())
            else:
                sweep(self.network, self.runtime, steps, pace or Pace())

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return mx.stream(self.backend.device)

    @contextlib.contextmanager
    def reading(self, profile: Profile, is_prompt: bool = False) -> Iterator[None]:
        """The block in which `network` may be used. What it gives is evaluated, and outlives it."""
        if self.store.void:
            raise ModelError(self.store.void)
        meter = self.weights.meter
        with self._passing, self.on_device(), self._buffers.passing(is_prompt):
            meter.start(profile)
            try:
                self.weights.begin()
                yield
                self.weights.give_back()
            except BaseException as error:
                self.weights.abandon(error)
                raise
            finally:
                meter.switch(Phase.OTHER)
                meter.start(Profile())

    def rest(self) -> None:
        # A reply that the collector closes may end in the middle of another's pass.
        if self._passing.acquire(blocking=False):
            try:
                self.runtime.products.rest()
                self._buffers.keep_freed(self.memory_plan.footprint.state, at_most=True)
            except BaseException as error:
                self.weights.abandon(error)
                raise
            finally:
                self._passing.release()

    def keep_only_products(self) -> None:
        """For a pool's worker: the resident tensors and the state make way for the cache."""
        del self.network
        self.runtime.routing = Routers(self.weights)
        gc.collect()  # The layers' modules refer to each other.
        mx.clear_cache()
        self.memory_plan.shed()

    def close(self) -> None:
        try:
            self.vision.release()
            self._buffers.close()
            self.store.close()
        finally:
            self.weights.close()

    def _fetch_spine(self) -> None:
        """Every token needs all of it, so it comes first and with progress shown."""
        store = self.store
        absent = store.model.absent_spine
        step = self._counter("Downloading the spine", sum(store.sizes[unit] for unit in absent))
        for leases in store.arrivals(absent):
            step(sum(store.sizes[lease.unit] for lease in leases))

    def _resident(self) -> dict[str, mx.array]:
        step = self._counter("Loading", self.store.catalog.bytes_of(Kind.RESIDENT))
        return {tensor.name: to_mlx(data) for tensor, data in self.weights.resident(step)}

    def _counter(self, verb: str, total: int) -> Callable[[int], None]:
        label, done = f"{verb} ({format_size(total)})", 0

        def step(size: int) -> None:
            nonlocal done
            done += size
            self.observer.progress(label, done, total)

        return step


def checked_logits(step: SequenceStep) -> Array:
    assert step.logits is not None
    return checked(step.logits)
