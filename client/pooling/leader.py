"""The first host, which runs the model and has every large product made by the units' owners."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.products import Outputs, positions_by_expert
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.engine.engine import Engine
from deltafin.client.kernels.backend import row_slices
from deltafin.client.kernels.conversions import as_rows, like
from deltafin.client.observer import Observer
from deltafin.client.pooling import messages
from deltafin.client.pooling.fingerprint import fingerprint
from deltafin.client.pooling.host_part import HostPart, Product
from deltafin.client.pooling.links import NOTHING
from deltafin.client.pooling.messages import HostResult, Order
from deltafin.client.pooling.pool import Pool
from deltafin.client.pooling.rank import LEADER
from deltafin.client.pooling.watchdog import Note
from deltafin.client.profile import Phase
from deltafin.client.store.client import StoreClient
from deltafin.client.store.routes import Routes
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.spine import Stack
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import Step, WidePass
from deltafin.daemon.protocol.routes import ID
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import InputError, PoolError
from deltafin.tiers.names.addresses import is_hosted


class LeadingClient(StoreClient):
    """Whatever it tells its own daemon of the routing, the other hosts tell theirs."""

    def __init__(self, settings: Settings, observer: Observer, pool: Pool) -> None:
        origin, share = settings.origin(), pool.place.share
        if is_hosted(origin.name):
            raise InputError("In a pool each host uses its own daemon: leave out --store.")
        if pool.is_in_use:
            raise InputError("A pool runs one model at a time: close the other first.")
        self.pool = pool
        self.by_host: dict[int, Counter[str]] = defaultdict(Counter)
        """The other hosts' part of `delivered`."""
        self._has_workers = False
        super().__init__(settings, origin, observer, share)

        def show(note: Note) -> None:
            (observer.warn if note.is_warning else observer.inform)(note.text)

        pool.watchdog.on_note = show

    def engine(self) -> Engine:
        """The other hosts load while this one does."""
        share = self.host_share
        self._observer.inform(f"Pool: {share.hosts} hosts, of which this one has share {share}.")
        self.ask_all(messages.Load(self.origin.name, self.model.spine, fingerprint(self)))
        self._has_workers = self.pool.is_in_use = True
        engine = Engine(self, self._observer)
        engine.runtime.products = PooledProducts(self, engine.runtime)
        return engine

    def ask_all(self, task: messages.Task) -> None:
        self.pool.branches.ask(Order(task, list(range(LEADER + 1, self.host_share.hosts + 1))))

    def collect(self) -> list[tuple[HostResult, Array]]:
        """Raises what another host could not do, after which the pool goes on."""
        found = self.pool.branches.collect()
        for part, _ in sorted(found, key=lambda each: each[0].host):
            self.delivered.update(part.delivered)
            self.by_host[part.host].update(part.delivered)
            for note in part.notes:
                self._observer.inform(note)
        for part, _ in found:
            if part.error:
                raise part.error.error()
        return found

    def announce(self, units: Iterable[int], urgency: Urgency) -> None:
        units = list(units)
        own = [unit for unit in units if self.owned[unit]]
        if len(own) < len(units):
            self.pool.branches.hint(messages.Soon(units))
        super().announce(own, urgency)

    def step(self, step: Step) -> None:
        self.pool.branches.hint(messages.RouteHint(step))
        super().step(step)

    def wide_pass(self, wide: WidePass) -> None:
        self.pool.branches.hint(messages.WidthHint(wide))
        super().wide_pass(wide)

    def report(
        self,
        routes: Routes,
        requests: Sequence[int] = (),
        positions: Sequence[int] = (),
        kept: Sequence[bool] | None = None,
    ) -> None:
        ids = routes.ids if kept is None else routes.ids[np.array(kept, bool)]
        if len(ids):
            used = messages.Used(routes.layers, ids.shape[2], ids.astype(ID).tobytes())
            self.pool.branches.hint(used)
        super().report(routes, requests, positions, kept)

    def reset(self, in_use: bool = False) -> None:
        self.pool.branches.hint(messages.Abandoned())
        super().reset(in_use)

    def close(self) -> None:
        has_workers, self._has_workers = self._has_workers, False
        try:
            # Hosts that are still at work are not waited for. The next `Load` unloads them.
            if has_workers and self.pool.branches.is_idle and not self.pool.watchdog.ending:
                with contextlib.suppress(PoolError):
                    self.ask_all(messages.Unload())
                    self.pool.branches.collect()
        finally:
            self.pool.is_in_use &= not has_workers
            super().close()


class PooledProducts:
    """The hosts' results are disjoint, so nothing is rounded twice."""

    def __init__(self, store: LeadingClient, runtime: Runtime) -> None:
        self._store = store
        self._runtime = runtime
        self._own = HostPart(runtime)
        self._numbers = {name: number for number, name in enumerate(runtime.weights.matrices)}
        self.environments = sorted(f"{part.host} {part.environment}" for part, _ in store.collect())

    def linear(self, x: Any, stack: Stack, width: int) -> Any:
        product = messages.Multiply([self._numbers[each.tensor.name] for each in stack.matrices])
        rows, hosts = as_rows(x), self._own.hosts_of(product)
        y = np.empty((len(rows), width), np.float32)
        runs = list(pairwise([0, *(np.flatnonzero(np.diff(hosts)) + 1).tolist(), width]))
        for host, values in self._gather(product, hosts, rows, Phase.SPINE_WAIT):
            rest = values.reshape(len(rows), -1)
            for start, stop in runs:
                if hosts[start] == host:
                    y[:, start:stop], rest = rest[:, : stop - start], rest[:, stop - start :]
        return like(x, y)

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array:
        product = messages.LookUp(self._numbers[matrix.tensor.name], columns, ids.tolist())
        return self._stacked(product, NOTHING, Phase.SPINE_WAIT)

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any:
        product = messages.Apply(layer, ids.astype(ID).tobytes())
        outputs = self._stacked(product, as_rows(x), Phase.EXPERT_WAIT)
        return like(x, self._runtime.backend.mix(outputs.reshape(*ids.shape, -1), weights))

    def expert_outputs(self, layer: int, x: Array, ids: Array, most: int) -> Iterator[Outputs]:
        order, flat = np.concatenate([*positions_by_expert(ids).values()]), ids.ravel()
        for rows in row_slices(len(order), most):
            where = order[rows]
            product = messages.Apply(layer, flat[where].astype(ID).tobytes())
            yield where, self._stacked(product, x[where // ids.shape[1]], Phase.EXPERT_WAIT)

    def rest(self) -> None:
        self._runtime.local.rest()
        pool = self._store.pool
        if pool.branches.is_idle and not pool.watchdog.ending:
            self._store.ask_all(messages.Rest())
            self._store.collect()

    def _stacked(self, product: Product, x: Array, waiting: Phase) -> Array:
        hosts = self._own.hosts_of(product)
        found = self._gather(product, hosts, x, waiting)
        y = np.empty((len(hosts), sum(v.size for _, v in found) // len(hosts)), np.float32)
        for host, values in found:
            y[hosts == host] = values.reshape(-1, y.shape[1])
        return y

    def _gather(
        self, product: Product, hosts: Array, x: Array, waiting: Phase
    ) -> list[tuple[int, Array]]:
        store, meter = self._store, self._runtime.weights.meter
        asked: list[int] = np.flatnonzero(np.bincount(hosts)).tolist()
        store.pool.watchdog.check()
        store.pool.branches.ask(Order(product, asked, x.shape if x.size else None), x)
        own = [(LEADER, self._own.compute(product, x))] if LEADER in asked else []
        working = meter.switch(waiting)
        found = store.collect()
        meter.count(sum(n for p, _ in found for tier, n in p.delivered.items() if tier != "memory"))
        meter.switch(working)
        return [*own, *((part.host, values) for part, values in found)]
