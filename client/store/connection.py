"""A client's tie to its home's daemon, for one model. If that daemon dies, it joins the next."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from deltafin.client.control.jobs import older_daemon, open_request, show_opening
from deltafin.client.control.launch import other_setting, start_daemon
from deltafin.client.control.link import PATIENCE_S, DaemonLink, DaemonLost
from deltafin.client.observer import Observer
from deltafin.client.store.leases import Lease, Leases
from deltafin.client.store.routes import Outbox
from deltafin.daemon import protocol
from deltafin.daemon.protocol import Opened, Plan, Reply, Reserve, Update
from deltafin.daemon.protocol.routes import Flush, Flushed
from deltafin.daemon.settings import Settings
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.errors import DaemonError, DeltafinError, ModelError
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import Origin
from deltafin.tiers.sources.forms import form_named
from deltafin.tiers.system.machine import raise_file_limit

MOST_RESTARTS = 5
"""In a row, without a unit arriving."""
TEND_S = 0.1
FLUSH_S = 2.0
BATCH = 8
"""Leases that the daemon wants back are taken and released so many at a time, or fewer.

One by one they cost a message each. All at once, the drive would rest while they are computed.
"""

Result = TypeVar("Result")


class DaemonConnection:
    def __init__(
        self,
        settings: Settings,
        origin: Origin,
        observer: Observer,
        host_share: HostShare = WHOLE,
        is_tower: bool = False,
    ) -> None:
        """With `is_tower`, the units are those of the model's vision tower."""
        for warning in settings.warnings:
            observer.warn(warning)
        self.settings = settings
        self.origin = origin
        self.host_share = host_share
        self.joins = 0
        """Goes up with each daemon joined, which knows nothing of earlier announcements."""
        self.void: str | None = None
        """Why no more tokens may be made: some of what was loaded has turned out wrong."""
        self._observer = observer
        # Without the packer there is nothing to check a product with, so the daemon unpacks.
        self.packs = settings.pack and can_pack()
        request = open_request(settings, origin)
        self._request = replace(
            request, spine=settings.spine, host_share=host_share, pack=self.packs, is_tower=is_tower
        )
        self._memory = settings.memory
        self._reserve: Reserve | None = None
        self._link: DaemonLink | None = None
        self._parked: list[tuple[DaemonLink, list[Lease]]] = []
        self._is_closed = False
        self._batch = 1
        self._notes: list[str] = []
        self._outbox = Outbox(settings)
        self._lock = threading.RLock()
        raise_file_limit()
        try:
            self.model = self._surviving(self._open, connect=False)
            self.folder = Path(self.model.folder)
            self.catalog = Catalog.load(self.folder / CATALOG)
            self.form = form_named(self.model.spine)
            if self.form:
                self.catalog = self.form.derive(self.catalog)
            self.origin = Origin(self.model.name or origin.name)
            # A later daemon must give the same spine, even if another was built meanwhile.
            self._request = replace(self._request, model=self.origin.name, spine=self.model.spine)
        except BaseException:
            self._close_link()
            raise
        self.packing = Packing(self.catalog)
        self.sizes: list[int] = self.catalog.sizes.tolist()
        self._both_sizes = self.sizes, self.packing.sizes.tolist()
        self._leases = Leases(self._both_sizes)
        stopped = threading.Event()
        self._stop_tending = weakref.finalize(self, stopped.set)
        tender = threading.Thread(target=_tend, args=(weakref.ref(self), stopped), daemon=True)
        tender.name = "deltafin-leases"
        tender.start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_tending()
            try:
                self._flush_routes()
            finally:
                self._disconnect()

    @property
    def known_as(self) -> tuple[protocol.Address, str] | None:
        """The daemon that it has joined, and its name there. Any thread may read it."""
        link = self._link
        return (link.address, link.identity) if link else None

    def map_writable(self) -> None:
        self._leases.writable = True

    def reserve(
        self,
        slots: int,
        state: int = 0,
        growth: int = 0,
        device: int | None = None,
        experts_only: bool = False,
        window: int = 0,
    ) -> Plan:
        """Makes sure that `slots` units can be held at once. See `protocol.Reserve`."""
        with self._lock:
            is_first = self._reserve is None
            wishes = self._memory, self.settings.prefetch, experts_only, self.settings.readers
            request = Reserve(slots, state, growth, device, *wishes, window)
            plan = self._surviving(lambda: self._plan(request))
            self._reserve = request
            self._batch = max(1, min(BATCH, plan.cache // self.model.slot_size // (2 * BATCH)))
            if is_first and (warning := other_setting(self.settings.memory, plan.setting)):
                self._observer.warn(warning)
            # A daemon that this client has to start anew gets the size of the one that died.
            self._memory = self.settings.memory or plan.setting
            return plan

    def reset(self, in_use: bool = False) -> None:
        """After an exception, which may have struck halfway through a message.

        `in_use` says that some leases must stay good.
        """
        with self._lock:
            if in_use:
                self._leases.drop()
                self._flush()
                return
            try:
                if self.settings.trace != "off":  # Heat can do without the last few tokens.
                    self._flush_routes()
            finally:
                self._disconnect()

    def tend(self) -> None:
        """Answers recalls while the connection's owner is busy or idle."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._close_parked()
            if self._link:
                self._link.check()
                self._drain(self._link)
                self._flush(even_hits=True)
                self._outbox.send(self._link.send, only_if_due=True)
        except DaemonLost:
            self._disconnect(park=True)
        except DeltafinError as error:
            self._notes.append(str(error))
            self._leases.drop()
        finally:
            self._lock.release()

    def _surviving(self, action: Callable[[], Result], connect: bool = True) -> Result:
        if self._is_closed:
            raise DaemonError("This model is closed: load it again.")
        for tries in range(MOST_RESTARTS):
            try:
                if connect and not self._link:
                    self._reconnect()
                return action()
            except DaemonLost:
                if not tries:
                    self._observer.warn("The daemon stopped, so another one takes over.")
                self._disconnect(park=True) if connect else self._close_link()
        raise DaemonError(
            "The daemon keeps stopping, or has lost its shared memory: run `deltafind stop` and "
            f"try again, or see {self.settings.home.log}."
        )

    def _open(self) -> Opened:
        home = self.settings.home
        address, _ = start_daemon(home, self._memory, on_demand=True, warn=self._observer.warn)
        link = self._link = DaemonLink(home, address, self._observer.warn)
        self.joins += 1
        link.send(self._request)
        reply = link.receive(PATIENCE_S)
        while isinstance(reply, protocol.Opening):
            show_opening(self._observer, reply)
            reply = link.receive()
        show_opening(self._observer, None)
        assert isinstance(reply, Opened)
        if self._request.is_tower and not reply.tower_edition:
            raise older_daemon("images")
        return reply

    def _reconnect(self) -> None:
        try:
            if self._open().id != self.model.id:
                raise ModelError(f"{self._request.model} changed while in use: load it again.")
            if self._reserve:
                # What this client has grown by now shows in the machine's free memory.
                self._plan(replace(self._reserve, memory=self._memory, growth=0))
        except BaseException:
            self._disconnect(park=True)
            raise

    def _close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def _disconnect(self, park: bool = False) -> None:
        """With `park`, leases in use stay good, even if the daemon only seemed to be gone."""
        fresh, link = Leases(self._both_sizes), self._link
        fresh.writable = self._leases.writable
        for lease in (held := self._leases.held.values()):
            lease.unbind()
        if link:
            self._parked.append((link, [lease for lease in held if lease.is_in_use]))
        # In one step, so that no interrupt leaves leases that nothing protects.
        self._link, self._leases = None, fresh
        self._close_parked(even_in_use=not park)

    def _close_parked(self, even_in_use: bool = False) -> None:
        for link, leases in list(self._parked):
            if even_in_use or not any(lease.is_in_use for lease in leases):
                self._parked.remove((link, leases))
                link.close()

    def _plan(self, request: Reserve) -> Plan:
        assert self._link
        self._link.send(request)
        while not isinstance(reply := self._link.receive(), Plan):
            self._apply(reply)
        return reply

    def _flush_routes(self) -> None:
        """A closing socket drops what it has not sent, so the last routes need an answer."""
        if not (self._link and self._outbox.is_used):
            return
        try:
            self._outbox.send(self._link.send)
            self._link.send(Flush())
            while not isinstance(reply := self._link.receive(FLUSH_S), Flushed):
                pass
            problem = reply.problem
        except DeltafinError:
            unsure = "The daemon has not confirmed the trace's last records, so it may lack them."
            problem = None if self.settings.trace == "off" else unsure
        if problem:
            self._observer.warn(problem)

    def _drain(self, link: DaemonLink) -> None:
        while reply := link.poll():
            self._apply(reply)

    def _apply(self, reply: Reply) -> None:
        if isinstance(reply, Update):
            self._leases.apply(reply)
            self._notes += filter(None, [*reply.notes, reply.void])
            self.void = self.void or reply.void

    def _flush(self, even_hits: bool = False) -> None:
        if (news := self._leases.news(even_hits)) and self._link:
            self._link.send(news)


def _tend(reference: "weakref.ref[DaemonConnection]", stopped: threading.Event) -> None:
    while not stopped.wait(TEND_S):
        if store := reference():
            store.tend()
        del store  # Or this thread would keep a forgotten connection alive.
