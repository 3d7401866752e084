"""What each request of a client does, and what the client is told in return."""

import contextlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from deltafin.daemon import protocol
from deltafin.daemon.cache.cache import Cache
from deltafin.daemon.cache.model_cache import ModelCache
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.clients.route_recorder import Recorder
from deltafin.daemon.clients.routes import TRACE, Tracing, checked
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import (
    Ask,
    JobRequest,
    Open,
    Opened,
    Refused,
    Remove,
    Reply,
    Reserve,
    Setup,
)
from deltafin.daemon.protocol.client_locks import clear_strays
from deltafin.daemon.protocol.routes import Flushed, Record
from deltafin.tiers.errors import DaemonError, DeltafinError, InputError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.system.locks import is_held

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
        wishes: DaemonDefaults,
        drop: Callable[[OpenModel], None],
    ) -> None:
        """`drop` is told of a model that a job has removed or repaired."""
        self.all: dict[bytes, ClientConnection] = {}
        self.last_active = time.monotonic()
        self.last_asked = -math.inf
        """When a client last wanted or used a unit. Any thread may read it."""
        self._recorder = Recorder()
        self._home = home
        self._wishes = wishes
        self._cache = cache
        self._drop = drop
        self.opener = Opener(home)
        self.jobs = JobRunner()
        self._opening: dict[str, list[tuple[ClientConnection, Open]]] = {}
        # Else the daemon that a too small --memory started would refuse the corrected one too.
        self._takes_a_setting = is_on_demand

    def open(self, identity: bytes, request: Open) -> None:
        session = self._join(identity, request.model)
        session.holder.hub = request.hub
        waiting = self._opening.setdefault(request.model, [])
        waiting.append((session, request))
        if len(waiting) == 1:
            self._start_opening(request)

    def note_use(self) -> None:
        self._wake()
        self.last_asked = self.last_active

    def unasked_s(self) -> float:
        return time.monotonic() - self.last_asked

    def start_job(self, identity: bytes, request: JobRequest) -> None:
        name, post = request.open.model, self._cache.plant.post
        if is_hosted(name):
            raise InputError(f"{name} is on another host: run this there, or set `store` to local.")
        users = [session for session in self.all.values() if session.name == name]
        prunes = isinstance(request, Setup) and request.prune and not request.dry_run
        # The dry run that comes before a pruning may not have left yet.
        if (isinstance(request, Remove) and users) or (prunes and any(not s.job for s in users)):
            raise StoreError(f"{name} is in use: end the commands that use it first.")
        session = self._join(identity, name)
        session.job = JobContext(
            self._home,
            self.opener,
            request.open.hub,
            lambda reply: post(partial(session.tell, reply)),
            lambda model: post(partial(self._drop, model)),
            unasked_s=self.unasked_s,
        )
        self.jobs.start(session.job, request)

    def reserve(self, session: ClientConnection, request: Reserve) -> None:
        cache, share = self._cache, _share_of(session)
        if self._takes_a_setting:
            cache.budget.setting = request.memory
        cache.admit(session.identity, share, request.slots - session.holder.reserve, request)
        self._takes_a_setting = False
        session.holder.reserve = request.slots
        self._wake()
        cache.rebalance()
        if request.prefetch and self._wishes.prefetch:
            share.prefetch.join(session.holder)
        session.tell(cache.plan_for(share))

    def ask(self, session: ClientConnection, request: Ask) -> None:
        share, holder = _share_of(session), session.holder
        pool, count = share.pool, len(share.model.catalog)
        if any(unit >= count for want in request.want for unit in want.units):
            raise DaemonError(f"The model has only {count} units.")
        if request.want and not holder.reserve:
            raise DaemonError("A client must reserve slots before it wants units.")
        for step in request.steps:
            share.prefetch.check(step)
        if request.used or request.want:
            self.note_use()
        pool.used(request.used)
        pool.release(holder, request.release)
        if request.unmapped:
            self._cache.plant.segments.unmapped(session.identity, request.unmapped)
            self._cache.rebalance()
        for want in request.want:
            pool.want(holder, want.units, want.ticket, want.urgency)
        pool.hurry(holder, request.hurry)
        for step in request.steps:
            share.prefetch.step(holder, step)

    def record(self, session: ClientConnection, request: Record) -> None:
        model = _share_of(session).model
        passes = [checked(routed, model.catalog) for routed in request.passes]
        trace = self._wishes if request.trace == "off" else request
        if trace.trace != "off" and session.tracing is None:
            named = trace.trace_path or request.trace_path or self._wishes.trace_path
            path = Path(named or self._home.traces / TRACE)
            session.tracing = Tracing(session.identity.decode(), path, trace.trace == "sync")
        self._recorder.add(model, passes, session.tracing)

    def flush(self, session: ClientConnection) -> None:
        def finish() -> None:
            problem = session.tracing.close() if session.tracing else None
            self._cache.plant.post(partial(session.tell, Flushed(problem)))

        self._recorder.then(finish)

    def stop(self) -> None:
        for session in list(self.all.values()):
            if session.tracing:
                self._recorder.then(session.tracing.close)
        self._recorder.close()

    def close(self, session: ClientConnection) -> None:
        del self.all[session.identity]
        if session.job:
            session.job.cancelled.set()
        if session.tracing:
            self._recorder.then(session.tracing.close)
        session.lock.close()
        with contextlib.suppress(OSError):
            (self._home.clients / session.identity.decode()).unlink()
        self.last_active = time.monotonic()
        if session.share:
            session.share.prefetch.leave(session.holder)
            session.share.pool.leave(session.holder)
            if not session.share.pool.holders:
                self._recorder.save(session.share.model)
        self._cache.plant.segments.unmapped(session.identity)
        self._cache.forget(session.identity)
        self._cache.rebalance()

    def bury_dead(self) -> None:
        """Never on a timer: a stopped client would wake and compute on other weights."""
        for session in list(self.all.values()):
            if not is_held(session.lock):
                log.info("Client %s is gone", session.identity.decode())
                self.close(session)
        clear_strays(self._home.clients, self.all)

    def warn(self, share: ModelCache, note: str) -> None:
        for session in self.all.values():
            if session.share is share:
                session.note(note)

    def serve(self, send: Callable[[bytes, Reply], bool]) -> None:
        """Admits what has room, then tells each client as much as its socket takes."""
        closed = [number for share in self._cache.shares.values() for number in share.drained()]
        for number in closed:
            for identity in self._cache.plant.segments.close(number):
                self.all[identity].unmap.append(number)
        if closed:
            self._cache.rebalance()
        for share in self._cache.shares.values():
            share.pool.serve()
        for session in self.all.values():
            while (reply := session.next_reply(self._cache.plant.segments)) and send(
                session.identity, reply
            ):
                del session.outbox[0]
        for share in self._cache.shares.values():
            share.prefetch.advance(time.monotonic())

    def _wake(self) -> None:
        self.last_active = time.monotonic()
        if self._cache.is_resting:
            self._cache.is_resting = False
            self._cache.rebalance()
            for share in self._cache.shares.values():
                share.prefetch.refill()

    def _join(self, identity: bytes, name: str) -> ClientConnection:
        if identity in self.all:
            raise DaemonError("A connection serves one model, or one job.")
        session = self.all[identity] = ClientConnection(identity, self._lock_of(identity), name)
        session.tell(protocol.Opening(0, 0))
        return session

    def _lock_of(self, identity: bytes) -> BinaryIO:
        if not _IDENTITY.fullmatch(identity):
            raise DaemonError("A client's identity must be the name of its lock.")
        try:
            return (self._home.clients / identity.decode()).open("rb", buffering=0)
        except OSError as error:
            raise DaemonError(f"The client's lock cannot be opened ({error}).") from error

    def _start_opening(self, request: Open) -> None:
        threading.Thread(target=self._open, args=(request,), daemon=True).start()

    def _open(self, request: Open) -> None:
        """On a thread of its own, since a folder can hang as a network can."""
        post = self._cache.plant.post

        def on_header(done: int, total: int) -> None:
            post(partial(self._tell_opening, request.model, protocol.Opening(done, total)))

        result: tuple[OpenModel, Opened] | Refused
        try:
            model = self.opener.open(request, on_header, "use")
            result = model, model.opened()
        except DeltafinError as error:
            log.warning("%s", error)
            result = Refused.of(error)
        except Exception as error:
            log.exception("Opening %s failed", request.model)
            why = f"Cannot open {request.model} ({error!r}): see {self._home.log}."
            result = Refused.of(StoreError(why))
        post(partial(self._opened, request, result))

    def _tell_opening(self, name: str, progress: protocol.Opening) -> None:
        for session, _ in self._opening.get(name, ()):
            session.tell(progress)

    def _opened(self, request: Open, result: tuple[OpenModel, Opened] | Refused) -> None:
        waiting = [w for w in self._opening.pop(request.model) if w[0].identity in self.all]
        # Those who came with another mirror or token get a try of their own.
        if others := [(session, own) for session, own in waiting if own != request]:
            self._opening[request.model] = others
        for session in (session for session, own in waiting if own == request):
            if isinstance(result, Refused):
                session.tell(result)
                continue
            log.info("Client %s opened %s", session.identity.decode(), request.model)
            session.share = self._cache.share_of(result[0])
            session.share.pool.holders.append(session.holder)
            session.tell(result[1])
        if others:
            self._start_opening(others[0][1])


def _share_of(session: ClientConnection) -> ModelCache:
    if session.share is None:
        raise DaemonError("A client must open a model first.")
    return session.share
