"""Every host but the first: it multiplies by its own units as it is told, and decides nothing."""

import contextlib
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.engine.engine import Engine
from deltafin.client.footprint import Claim
from deltafin.client.observer import Observer
from deltafin.client.pooling import messages
from deltafin.client.pooling.fingerprint import fingerprint
from deltafin.client.pooling.host_part import HostPart, Product
from deltafin.client.pooling.links import NOTHING
from deltafin.client.pooling.messages import HostReply, HostResult, Order
from deltafin.client.pooling.pool import Pool
from deltafin.client.pooling.watchdog import Ending, Note
from deltafin.client.profile import Profile
from deltafin.client.store.announce import announce_model
from deltafin.client.store.client import StoreClient
from deltafin.client.store.routes import Routes
from deltafin.daemon.protocol import Refused, Urgency
from deltafin.daemon.protocol.routes import ID
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import DeltafinError, PoolError
from deltafin.tiers.names.origin import Origin, short_name

PROGRESS_EVERY_S = 15.0
COPIES = 4
"""Of a product's activations, on their way through the back end and the ring."""


def work(pool: Pool, settings: Callable[[], Settings]) -> NoReturn:
    """The watchdog ends the process."""
    name = pool.place.name(pool.place.host)
    try:
        worker = _Worker(pool, settings())
        while True:
            worker.answer()
    except DeltafinError as error:
        pool.watchdog.end(Ending(f"{name}: {error}"))
    except Exception as error:
        pool.watchdog.note(Note(f"{name}: {traceback.format_exc()}", is_warning=True))
        pool.watchdog.end(Ending(f"{name} has failed ({error!r}): please report it."))
    pool.watchdog.wait()
    raise SystemExit(1)


class _Messenger(Observer):
    """Only the leader prints."""

    def __init__(self, pool: Pool) -> None:
        self.name = pool.place.name(pool.place.host)
        self.notes: list[str] = []
        self._watchdog = pool.watchdog
        self._due: float | None = None

    def inform(self, text: str) -> None:
        self.notes.append(f"{self.name}: {text}")

    def warn(self, text: str) -> None:
        self._watchdog.note(Note(f"{self.name}: {text}", is_warning=True))

    def progress(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if done >= total:
            self._due = None
        elif self._due is None or now >= self._due:
            if self._due:
                self._watchdog.note(Note(f"{self.name}: {label}: {done / total:.0%}", False))
            self._due = now + PROGRESS_EVERY_S


class _Worker:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._settings = settings
        self._messenger = _Messenger(pool)
        self._model: _Model | None = None

    def answer(self) -> None:
        pool = self._pool
        assert pool.parent
        order, x = pool.parent.receive(Order)
        for hint in order.hints:
            pool.branches.hint(hint)
        pool.branches.ask(order, x)
        if self._model:
            for hint in order.hints:
                self._model.heed(hint)
        found = [self._do(order.task, x)] if pool.place.host in order.hosts else []
        found += pool.branches.collect()
        values = np.concatenate([values.ravel() for _, values in found])
        pool.parent.send(HostReply([part for part, _ in found]), values)

    def _do(self, task: messages.Task, x: Array) -> tuple[HostResult, Array]:
        values, error, environment, delivered = NOTHING, None, "", {}
        if isinstance(task, messages.Load | messages.Unload):
            if self._model:
                self._model.close()
            self._model = None
            if isinstance(task, messages.Load):
                self._model = _Model(self._pool, self._settings, task, self._messenger)
                environment = self._model.environment
        else:
            assert self._model
            try:
                values = self._model.do(task, x)
            except DeltafinError as failure:
                refused = Refused.of(failure)
                error = Refused(refused.kind, f"{self._messenger.name}: {refused.message}")
            delivered = self._model.newly_delivered()
        notes, self._messenger.notes = self._messenger.notes, []
        host = self._pool.place.host
        return HostResult(host, values.size, delivered, notes, error, environment), values


class _Model:
    def __init__(
        self, pool: Pool, settings: Settings, load: messages.Load, observer: Observer
    ) -> None:
        settings = replace(settings, spine=load.spine, store=None, trace="off", trace_path=None)
        self._store = store = StoreClient(settings, Origin(load.model), observer, pool.place.share)
        if fingerprint(store) != load.fingerprint:
            raise PoolError(
                f"Its {short_name(load.model)} has other weights than the first host's: "
                "give all hosts one revision, which `deltafin status --json` shows."
            )
        announce_model(store, observer)
        # It is built as on one host, so a family's experts need nothing more for a pool.
        self._engine = engine = Engine(store, observer)
        engine.keep_only_products()
        self._own = HostPart(engine.runtime)
        self.environment = " ".join(engine.environment)
        self._told = Counter(store.delivered)
        self._reading: contextlib.ExitStack | None = None

    def close(self) -> None:
        self._end_reading()
        self._engine.close()

    def heed(self, hint: messages.Hint) -> None:
        store = self._store
        if isinstance(hint, messages.Soon):
            owned = [unit for unit in hint.units if store.owned[unit]]
            self._engine.weights.access.announce(owned, Urgency.SOON)
            store.flush()
        elif isinstance(hint, messages.RouteHint):
            if store.settings.prefetch:
                store.step(hint.step)
        elif isinstance(hint, messages.WidthHint):
            store.wide_pass(hint.wide)
        elif isinstance(hint, messages.Used):
            ids = np.frombuffer(hint.ids, ID).reshape(-1, len(hint.layers), hint.top_k)
            store.report(Routes(hint.layers, ids, np.ones(ids.shape, np.float32)))
        else:
            self._end_reading()
            self._engine.weights.abandon()

    def do(self, task: Product | messages.Rest, x: Array) -> Array:
        engine = self._engine
        if isinstance(task, messages.Rest):
            self._end_reading()
            engine.rest()
            engine.memory_plan.settle(1)
            return NOTHING
        activations = Claim(COPIES * self._own.size_of(task, x))
        engine.memory_plan.chunk_rows(max(1, len(x)), 0, 1, activations)
        # One block for many products, since a unit may end one matrix and begin the next.
        reading, self._reading = self._reading, None
        with reading or contextlib.ExitStack() as stack:
            if not reading:
                stack.enter_context(engine.reading(Profile()))
            values = self._own.compute(task, x)
            self._reading = stack.pop_all()
        return values

    def newly_delivered(self) -> dict[str, int]:
        told, self._told = self._told, Counter(self._store.delivered)
        return dict(self._told - told)

    def _end_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading:
            reading.close()
