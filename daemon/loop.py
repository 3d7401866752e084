"""The daemon's loop: the one thread that owns all state."""

import contextlib
import errno
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import zmq

from deltafin.daemon import protocol
from deltafin.daemon.cache.cache import Cache
from deltafin.daemon.cache.model_cache import CacheResources
from deltafin.daemon.cache.segments import Segments
from deltafin.daemon.clients.handlers import DaemonDefaults, Handlers
from deltafin.daemon.clients.reports import (
    report_client,
    report_drive_rates,
    report_model,
    report_requests,
)
from deltafin.daemon.config_watcher import ConfigWatcher
from deltafin.daemon.hosting.hosting import Hosting
from deltafin.daemon.hosting.offers import make_offer
from deltafin.daemon.hosting.server import PeerServer
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.sockets import MORE
from deltafin.daemon.protocol import Address, Refused, Reply, Request
from deltafin.daemon.protocol.activity import Running
from deltafin.daemon.protocol.jobs import Proceed
from deltafin.daemon.protocol.routes import Flush, Record
from deltafin.daemon.protocol.wire import has_message
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import DaemonError, DeltafinError
from deltafin.tiers.home import FREE_SPACE, OTHER_HOME, Home
from deltafin.tiers.names.addresses import parse_address
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system import machine
from deltafin.tiers.system.mounts import mount_folders
from deltafin.warmer.trace_watcher import TraceWatcher

log = logging.getLogger(__name__)

TICK_S = 0.2
SENDING_S = 0.005  # A tracker cannot wake the loop when its send is done.
READING_S = 0.001  # For so long a native read that is over may wait for others.
REQUESTS_PER_TURN = 64  # A client that floods the socket must not starve the rest of the loop.


@dataclass(frozen=True)
class DaemonOptions:
    memory: int | None = None
    exit_after_s: float | None = None
    """Set for a daemon that a client started: how long it stays without clients."""
    rest_after_s: float = 300.0
    """How long without a request before the cache is given back."""
    read_memory: Callable[[], machine.MemoryReading] = machine.read_memory
    defaults: DaemonDefaults = field(default_factory=DaemonDefaults)
    listen: str | None = None
    """Where to serve other hosts."""


class Daemon:
    def __init__(self, home: Home, address: Address, options: DaemonOptions) -> None:
        self._home = home
        self._address = address
        self._options = options
        self._started = time.monotonic()
        self._is_stopping = False
        self._posted: deque[Callable[[], None]] = deque()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        self._resources = CacheResources(
            Segments(home.run / "segments", address.epoch),
            self._post,
            self._wakeup_writer,
            lambda model_cache, note: self._handlers.warn(model_cache, note),
        )
        self._cache = Cache(self._resources, options.memory, options.read_memory)
        self._handlers: Handlers = Handlers(
            home, self._cache, options.exit_after_s is not None, options.defaults, self._drop
        )
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        # Without it, a reply past the high-water mark is dropped in silence.
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._socket.setsockopt(zmq.MAXMSGSIZE, protocol.LARGEST_REQUEST)
        self._socket.setsockopt(zmq.LINGER, 0)
        try:
            self._socket.bind(f"ipc://{address.socket}")
        except zmq.ZMQError as error:
            # exFAT and most network shares answer with "Input/output error", or "not permitted".
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise DaemonError(
                f"Cannot listen at {address.socket} ({os.strerror(error.errno or 0)}): "
                + (FREE_SPACE if is_full else OTHER_HOME)
            ) from error
        self._poller = zmq.Poller()
        offer = partial(make_offer, home, self._handlers.opener)
        self.hosting: Hosting = Hosting(
            Keys(home),
            self._poller,
            lambda listener: PeerServer(listener, self._cache, offer, self._handlers.note_use),
        )
        # A daemon that nobody watches start must serve its own host, whatever the network does.
        self.hosting.listen(options.listen, or_later=options.exit_after_s is not None)

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._is_stopping = True
        self._post(lambda: None)

    def run(self, owns_home: Callable[[], bool]) -> None:
        poller, hosting = self._poller, self.hosting
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._wakeup_reader, zmq.POLLIN)
        next_tick = 0.0
        watcher = ConfigWatcher(
            self._home,
            lambda before, now: self._post(partial(self._follow_settings, before, now)),
            self._handlers.opener.drives.look_soon,
            mount_folders(),
        )
        traces = TraceWatcher(self._home, self._handlers.opener.known)
        traces.start()
        self._handlers.idle.start()
        try:
            while not self._is_stopping:
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + TICK_S
                    self._tick(now, owns_home)
                wait_s = next_tick - now
                if server := hosting.server:
                    server.begin()
                self._handlers.serve(self._send)
                if server:
                    server.deliver()
                    wait_s = min(wait_s, SENDING_S) if server.is_sending else wait_s
                if any(each.reads.direct_count for each in self._cache.models.values()):
                    wait_s = READING_S
                ready = dict(poller.poll(max(1, round(wait_s * 1000))))
                if self._wakeup_reader in ready:
                    os.read(self._wakeup_reader, 4096)
                for model_cache in list(self._cache.models.values()):
                    model_cache.finish_reads()
                while self._posted:
                    self._posted.popleft()()
                if self._socket in ready:
                    self._receive()
                if (server := hosting.server) and server.listener.socket in ready:
                    server.receive()
        finally:
            hosting.close()
            self._socket.close()
            self._resources.segments.unlink_all()
            self._handlers.stop()
            watcher.stop()
            traces.stop()

    def _drop(self, model: OpenModel) -> None:
        if server := self.hosting.server:
            server.withdraw(model)
        self._cache.drop(model)

    def _follow_settings(self, before: Settings, now: Settings) -> None:
        """Clients read the other settings for themselves."""
        if now.listen != before.listen and self.hosting.address == before.listen:
            self.hosting.listen(now.listen, or_later=True)
        elif now.listen != before.listen:
            log.warning("The listen in config.toml has changed, but the daemon's --listen holds.")
        if now.memory == before.memory:
            return
        if self._cache.budget.setting == before.memory:
            self._cache.change_setting(now.memory)
            size = format_size(now.memory) if now.memory else "auto"
            log.info("config.toml sets the memory to %s", size)
        else:
            log.warning("The memory in config.toml has changed, but the daemon's --memory holds.")

    def _post(self, action: Callable[[], None]) -> None:
        self._posted.append(action)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_writer, b"!")

    def _tick(self, now: float, owns_home: Callable[[], bool]) -> None:
        clients, cache, options = self._handlers, self._cache, self._options
        if not owns_home():
            log.warning("The home folder was removed")
            self.stop()
            return
        clients.close_dead()
        self._count(now)
        if any(model_cache.reads.all for model_cache in cache.models.values()):
            clients.last_active = now
        idle = now - clients.last_active
        is_needed = clients.all or self.hosting.address or clients.idle.is_verifying
        if options.exit_after_s is not None and not is_needed and idle > options.exit_after_s:
            self.stop()
        self.hosting.tick(now)
        cache.is_resting = idle > options.rest_after_s
        cache.follow_pressure(now)
        cache.rebalance()
        for model_cache in cache.models.values():
            model_cache.relieve(now)
            # In ticks, so that time for which the process was stopped does not count.
            model_cache.reads.watch(TICK_S)

    def _count(self, now: float) -> None:
        resources, drives = self._resources, self._handlers.opener.drives.all
        self._handlers.recent.count(
            now,
            resources.bytes_read,
            {drive.name: drive.throughput.delivered for drive in drives},
            {id: stats.usage.experts for id, stats in resources.stats.items()},
        )

    def _receive(self) -> None:
        for _ in range(REQUESTS_PER_TURN):
            if not has_message(self._socket):
                return
            identity, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            try:
                if len(frames) != 1:
                    raise DaemonError("A message has one frame.")
                reply = self._handle(identity, *protocol.decode_request(frames[0]))
            except DeltafinError as error:
                reply = Refused.of(error)
            except Exception as error:
                log.exception("A request failed")
                reply = Refused.of(DaemonError(f"The daemon failed ({error!r}): see its log."))
            if reply:
                self._send(identity, reply)

    def _handle(self, identity: bytes, epoch: str, request: Request) -> Reply | None:
        clients = self._handlers
        client = clients.all.get(identity)
        # A release that was queued for a dead daemon must not end a lease of this one.
        if epoch != self._address.epoch:
            return protocol.Unknown()
        if isinstance(request, protocol.Status):
            return self._report()
        if isinstance(request, protocol.Listen):
            self.hosting.listen(request.address and parse_address(request.address, to_listen=True))
            return self._report()
        if isinstance(request, protocol.Open):
            clients.open(identity, request)
        elif isinstance(request, protocol.JobRequest):
            clients.start_job(identity, request)
        elif isinstance(request, Running):
            clients.note_running(request)
        elif client is None:
            return protocol.Unknown()
        elif isinstance(request, protocol.Ask):
            clients.ask(client, request)
        elif isinstance(request, Proceed):
            if client.job:
                client.job.proceed(request)
        elif isinstance(request, Record):
            clients.record(client, request)
        elif isinstance(request, Flush):
            clients.flush(client)
        elif isinstance(request, protocol.Reserve):
            clients.reserve(client, request)
        else:
            clients.close(client)
        return None

    def _send(self, identity: bytes, reply: Reply) -> bool:
        try:
            data = protocol.encode(self._address.epoch, reply)
        except (OverflowError, TypeError, ValueError) as error:
            log.exception("A reply cannot be encoded")
            failure = DaemonError(f"The daemon failed ({error!r}): see its log.")
            data = protocol.encode(self._address.epoch, Refused.of(failure))
        try:
            self._socket.send(identity, MORE)
            self._socket.send(data, zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _report(self) -> protocol.Report:
        self._handlers.close_dead()
        clients, recent, now = self._handlers.all.values(), self._handlers.recent, time.monotonic()
        return protocol.Report(
            pid=self._address.pid,
            uptime_s=round(now - self._started, 1),
            memory_setting=self._cache.budget.setting,
            memory_budget=self._cache.budget.size,
            memory_used=self._resources.segments.used,
            clients=len(clients),
            leases=sum(len(client.holder.leases) for client in clients),
            reads=sum(len(each.reads.all) for each in self._cache.models.values()),
            units_read=dict(self._resources.units_read),
            bytes_read=dict(self._resources.bytes_read),
            models=[
                report_model(stats, self._cache.models.values(), clients, recent, now)
                for stats in self._resources.stats.values()
            ],
            connected=[report_client(client) for client in clients],
            jobs=self._handlers.jobs.describe(),
            drives=self._handlers.opener.drives.health(),
            listener=self.hosting.report(),
            requests=[each for client in clients for each in report_requests(client)],
            rates=recent.tiers.rates(),
            drive_rates=report_drive_rates(
                recent, self._handlers.opener.drives.all, self._cache.models.values()
            ),
        )
