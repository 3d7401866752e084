"""A small mixture-of-experts model as a drafter: a second engine, served by the same daemon."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

from deltafin.client.arrays import Array
from deltafin.client.drafts.small_model import CHUNK
from deltafin.client.engine.engine import Engine, checked_logits
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.observer import Observer
from deltafin.client.profile import Profile
from deltafin.client.store.client import StoreClient
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.names.origin import Origin, short_name
from deltafin.tiers.sizes import format_size


class MixtureModel:
    """Its routes are not reported, so heat and traces tell only of real answers."""

    def __init__(self, origin: Origin, main: Engine) -> None:
        settings = dataclasses.replace(
            main.store.settings, spine="auto", trace="off", trace_path=None, wire=False, warnings=()
        )
        observer = _Aside(main.observer)
        with contextlib.ExitStack() as stack:
            store = StoreClient(settings, origin, observer)
            stack.callback(store.close)
            if absent := _absent(store):
                main.observer.inform(
                    f"Drafts: downloading up to {format_size(absent)} of "
                    f"{short_name(origin.name)}, its experts when they are needed."
                )
            self._engine = engine = Engine(store, observer)
            stack.callback(engine.close)
            engine.memory_plan.chunk_rows(CHUNK, CHUNK, CHUNK)
            stack.pop_all()
        self.size = store.catalog.total_bytes
        self.tokenizer = engine.tokenizer
        self.stop_ids: Collection[int] = engine.stop_ids
        self.vocabulary, self.context = engine.network.vocabulary, engine.network.context
        self.footprint = engine.memory_plan.footprint

    def make_cache(self) -> list[Cache]:
        return self._engine.network.make_cache()

    def run(
        self, ids: Sequence[int], caches: list[Cache], scored: int
    ) -> tuple[Array, list[Cache]]:
        step = SequenceStep(ids, caches, scored)
        self._engine.run([step], Profile())
        self._engine.rest()
        return checked_logits(step), step.state_after(len(ids))

    def close(self) -> None:
        self._engine.close()


def _absent(store: StoreClient) -> int:
    model, catalog = store.model, store.catalog
    largest = int(catalog.sizes[catalog.of_kind(Kind.EXPERT)].max())
    spine = sum(store.sizes[unit] for unit in model.absent_spine)
    return 0 if store.origin.is_folder else spine + model.absent_experts * largest


class _Aside(Observer):
    """The back end and the cache were announced for the main model, and are not again."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def inform(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        self._observer.warn(f"Draft model: {text}")

    def progress(self, label: str, done: float, total: float) -> None:
        self._observer.progress(f"Draft model: {label}", done, total)
