"""What each request of a client does, and what the client is told in return."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deltafin.daemon import protocol
from deltafin.daemon.cache.cache import Cache
from deltafin.daemon.cache.model_cache import ModelCache
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.clients.opening_queue import OpeningQueue
from deltafin.daemon.clients.recent import RecentWork
from deltafin.daemon.clients.route_recorder import RouteRecorder
from deltafin.daemon.clients.routes import TRACE, Tracing, checked
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.idle import IdleJobs
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Ask, JobRequest, Open, Reply, Reserve
from deltafin.daemon.protocol.activity import Running
from deltafin.daemon.protocol.client_locks import clear_strays
from deltafin.daemon.protocol.routes import Flushed, Record
from deltafin.daemon.settings import MOST_READERS
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import DaemonError, InputError, StoreError, explained
from deltafin.tiers.home import Home
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.system.locks import is_held
from deltafin.warmer.traces.writer import TraceWriter

log = logging.getLogger(__name__)

_IDENTITY = re.compile(rb"[0-9a-f-]{8,64}")


@dataclass(frozen=True)
class DaemonDefaults:
    """What the daemon's own variables ask for all its clients."""

    prefetch: bool = True
    trace: str = "off"
    trace_path: str | None = None


class Handlers:
    def __init__(
        self,
        home: Home,
        cache: Cache,
        is_on_demand: bool,
        defaults: DaemonDefaults,
        drop: Callable[[OpenModel], None],
    ) -> None:
        """`drop` is told of a model that a job has removed or repaired."""
        self.all: dict[bytes, ClientConnection] = {}
        self.last_active = time.monotonic()
        self.last_asked = -math.inf
        """When a client last wanted or used a unit. Any thread may read it."""
        self.recent = RecentWork()
        self._recorder = RouteRecorder()
        self._home = home
        self._defaults = defaults
        self._cache = cache
        self._drop = drop
        self.opener = Opener(home)
        self.jobs = JobRunner()
        post = cache.resources.post
        self.idle = IdleJobs(home, self.opener, self.jobs, post, self.unasked_s, void=self._void)
        self._openings = OpeningQueue(home, self.opener, cache, self.all)
        # Else the daemon that a too small --memory started would refuse the corrected one too.
        self._takes_a_setting = is_on_demand

    def open(self, identity: bytes, request: Open) -> None:
        client = self._join(identity, request.model)
        client.holder.hub = request.hub
        self.idle.note_use(request)
        self._openings.add(client, request)

    def note_use(self) -> None:
        self._wake()
        self.last_asked = self.last_active

    def unasked_s(self) -> float:
        return time.monotonic() - self.last_asked

    def start_job(self, identity: bytes, request: JobRequest) -> None:
        name, post = request.open.model, self._cache.resources.post
        if is_hosted(name):
            raise InputError(f"{name} is on another host: run this there, or set `store` to local.")
        self.close_dead()  # A command that has just failed is no rival of its second run.
        users = [client for client in self.all.values() if client.name == name]
        prunes = isinstance(request, protocol.Setup) and request.prune and not request.dry_run
        # The dry run that comes before a pruning may not have left yet.
        if any(isinstance(request, protocol.Remove) or (prunes and not u.job) for u in users):
            raise StoreError(
                f"{name} is in use: end the commands or the server that use it first. "
                "`deltafin status` shows them."
            )
        client = self._join(identity, name)
        self.idle.note_use(request.open)
        client.job = JobContext(
            self._home,
            self.opener,
            request.open.hub,
            lambda reply: post(partial(client.tell, reply)),
            lambda model: post(partial(self._drop, model)),
            unasked_s=self.unasked_s,
            void=self._void,
        )
        self.jobs.start(client.job, request)

    def reserve(self, client: ClientConnection, request: Reserve) -> None:
        cache, model_cache = self._cache, _cache_of(client)
        if self._takes_a_setting:
            cache.budget.setting = request.memory
        cache.admit(client.identity, model_cache, request.slots - client.holder.reserve, request)
        self._takes_a_setting = False
        client.holder.reserve, client.holder.window = request.slots, request.window
        model_cache.reads.per_drive = min(request.readers or READERS, MOST_READERS)
        self._wake()
        cache.rebalance()
        if request.prefetch and self._defaults.prefetch:
            model_cache.prefetch.join(client.holder)
        client.tell(cache.plan_for(model_cache))

    def ask(self, client: ClientConnection, request: Ask) -> None:
        model_cache, holder = _cache_of(client), client.holder
        table, count = model_cache.table, len(model_cache.model.catalog)
        if any(unit >= count for want in request.want for unit in want.units):
            raise DaemonError(f"The model has only {count} units.")
        if request.want and not holder.reserve:
            raise DaemonError("A client must reserve slots before it wants units.")
        for step in request.steps:
            model_cache.prefetch.check(step)
        for wide in request.wide:
            model_cache.prefetch.check(wide)
        if request.used or request.want or request.reused:
            self.note_use()
        model_cache.count_reused(request.reused)
        table.used(request.used)
        table.release(holder, request.release)
        if request.unmapped:
            self._cache.resources.segments.unmapped(client.identity, request.unmapped)
            self._cache.rebalance()
        for want in request.want:
            model_cache.want(holder, want)
        table.hurry(holder, request.hurry)
        for wide in request.wide:
            table.routed_wide(
                model_cache.model.catalog.expert_ranges[wide.layer].start, wide.chosen
            )
        for step in request.steps:
            model_cache.prefetch.step(holder, step)

    def record(self, client: ClientConnection, request: Record) -> None:
        model = _cache_of(client).model
        passes = [checked(routed, model.catalog) for routed in request.passes]
        trace = self._defaults if request.trace == "off" else request
        if trace.trace != "off" and client.tracing is None:
            named = trace.trace_path or request.trace_path or self._defaults.trace_path
            path = Path(named or self._home.traces / TRACE)
            new_writer = partial(TraceWriter, path, trace.trace == "sync", parents=bool(named))
            client.tracing = Tracing(client.identity.decode(), new_writer)
        self._recorder.add(model, passes, client.tracing)

    def note_running(self, told: Running) -> None:
        """It may have been overtaken by its client's `close`, which came on another socket."""
        client = self.all.get(told.client.encode())
        if not (client and client.model_cache):
            return
        model = client.model_cache.model
        ranges = model.catalog.expert_ranges
        if any(max(ids, default=0) >= len(ranges.get(layer, ())) for layer, ids in told.routed):
            raise DaemonError("The model lacks a layer or an expert that is said to be routed.")
        client.requests, client.load = told.requests, told.load
        self.recent.note_routed(model.id, told.routed, time.monotonic())

    def flush(self, client: ClientConnection) -> None:
        def finish() -> None:
            problem = client.tracing.close() if client.tracing else None
            self._cache.resources.post(partial(client.tell, Flushed(problem)))

        self._recorder.then(finish)

    def stop(self) -> None:
        self.idle.stop()
        for client in list(self.all.values()):
            if client.tracing:
                self._recorder.then(client.tracing.close)
        self._recorder.close()

    def close(self, client: ClientConnection) -> None:
        del self.all[client.identity]
        if client.job:
            client.job.cancelled.set()
        if client.tracing:
            self._recorder.then(client.tracing.close)
        client.lock.close()
        with contextlib.suppress(OSError):
            (self._home.clients / client.identity.decode()).unlink()
        self.last_active = time.monotonic()
        if client.model_cache:
            client.model_cache.prefetch.leave(client.holder)
            client.model_cache.table.leave(client.holder)
            if not client.model_cache.table.holders:
                self._recorder.save(client.model_cache.model)
        self._cache.resources.segments.unmapped(client.identity)
        self._cache.forget(client.identity)
        self._cache.rebalance()

    def close_dead(self) -> None:
        """Never on a timer: a stopped client would wake and compute on other weights."""
        for client in list(self.all.values()):
            if not is_held(client.lock):
                log.info("Client %s is gone", client.identity.decode())
                self.close(client)
        clear_strays(self._home.clients, self.all)

    def warn(self, model_cache: ModelCache, note: str) -> None:
        for client in self.all.values():
            if client.model_cache is model_cache:
                client.note(note)

    def serve(self, send: Callable[[bytes, Reply], bool]) -> None:
        """Admits what has room, then tells each client as much as its socket takes."""
        caches, segments = self._cache.models.values(), self._cache.resources.segments
        closed = [number for model_cache in caches for number in model_cache.drained()]
        for number in closed:
            for identity in segments.close(number):
                self.all[identity].unmap.append(number)
        if closed:
            self._cache.rebalance()
        for model_cache in caches:
            model_cache.serve()
        for client in self.all.values():
            while (reply := client.next_reply(segments)) and send(client.identity, reply):
                del client.outbox[0]
        for model_cache in caches:
            model_cache.read_unasked()

    def _void(self, name: str, why: str) -> None:
        """From any thread."""

        def tell() -> None:
            for client in self.all.values():
                if client.name == name and client.model_cache and not client.is_void:
                    client.is_void = True
                    client.tell(protocol.Update(void=why))

        log.warning("%s", why)
        self._cache.resources.post(tell)

    def _wake(self) -> None:
        self.last_active = time.monotonic()
        if self._cache.is_resting:
            self._cache.is_resting = False
            self._cache.rebalance()
            for model_cache in self._cache.models.values():
                model_cache.prefetch.refill()

    def _join(self, identity: bytes, name: str) -> ClientConnection:
        if identity in self.all:
            raise DaemonError("A connection serves one model, or one job.")
        if not _IDENTITY.fullmatch(identity):
            raise DaemonError("A client's identity must be the name of its lock.")
        try:
            lock = (self._home.clients / identity.decode()).open("rb", buffering=0)
        except OSError as error:
            raise DaemonError(f"The client's lock cannot be opened. {explained(error)}") from error
        client = self.all[identity] = ClientConnection(identity, lock, name)
        client.tell(protocol.Opening(0, 0))
        return client


def _cache_of(client: ClientConnection) -> ModelCache:
    if client.model_cache is None:
        raise DaemonError("A client must open a model first.")
    return client.model_cache
