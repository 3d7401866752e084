"""Tells the daemon of a model's running requests, for `status` and the page.

It has a thread and a socket of its own, and only reads what the passes leave behind. So no layer
does anything for it, and it goes on while the model's own connection waits for a drive.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable

import zmq
from msgspec.structs import replace

from deltafin.client.arrays import Array
from deltafin.client.control.link import DaemonLink
from deltafin.client.decoding.generation import Generation
from deltafin.client.decoding.load import LoadMeter
from deltafin.client.store.client import StoreClient
from deltafin.daemon.protocol import Address
from deltafin.daemon.protocol.activity import Activity, Running, TimeShares
from deltafin.daemon.protocol.leases import STEP_ROWS
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.home import Home

EVERY_S = 0.25
MOST_QUEUED = 4
MOST_TOLD = 1000

Chosen = tuple[Array, Array]


class StatusFeed:
    """Its thread runs only while there are requests, and holds neither them nor their model."""

    def __init__(self, store: StoreClient, chosen: Callable[[int], Chosen | None]) -> None:
        """`chosen` gives a layer's latest routing, which is a new object each time."""
        self._store, self._chosen = store, chosen
        self._generations: list[weakref.ref[Generation]] = []
        self._lock = threading.Lock()
        self._is_feeding = False
        self._closed = threading.Event()
        self._load = LoadMeter(store.delivered)
        self.begin_pass = self._load.begin_pass
        self._seen: dict[int, Chosen] = {}

    def add(self, generation: Generation) -> None:
        """From any thread."""
        with self._lock:
            self._generations.append(weakref.ref(generation))
            if not self._is_feeding:
                args = weakref.ref(self), self._store.settings.home, self._closed
                thread = threading.Thread(None, _feed, "deltafin-status", args, daemon=True)
                with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
                    thread.start()
                    self._is_feeding = True

    def close(self) -> None:
        """The daemon forgets the requests along with the model's connection."""
        self._closed.set()

    def tell(self, sender: "_Sender") -> bool:
        """Sends what has changed, and says whether there will be more to tell."""
        requests, is_sending = self._activities(), False
        if known_as := self._store.known_as:
            address, client = known_as
            message = Running(client, requests, self._load_of(requests), self._newly_routed())
            is_sending = sender.send(address, message)
        with self._lock:
            # A socket that closes drops what it has not sent, so the last message gets a turn.
            self._is_feeding = bool(self._generations) or is_sending
            return self._is_feeding

    def _activities(self) -> list[Activity]:
        with self._lock:
            found = [it for each in self._generations if (it := each()) and not it.is_over]
            self._generations = [weakref.ref(each) for each in found]
        return [each.activity for each in found[:MOST_TOLD]]

    def _load_of(self, requests: list[Activity]) -> TimeShares | None:
        if all(each.phase in ("queued", "parked") for each in requests):
            self._load.forget()
            return None
        return self._load.measure()

    def _newly_routed(self) -> list[tuple[int, list[int]]]:
        routed = []
        for layer in self._store.catalog.expert_ranges:
            if (chosen := self._chosen(layer)) and chosen is not self._seen.get(layer):
                self._seen[layer] = chosen
                routed.append((layer, sorted(set(chosen[0][-STEP_ROWS:].ravel().tolist()))))
        return routed


class _Sender:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._link: DaemonLink | None = None
        self._told: Running | None = None

    def send(self, address: Address, message: Running) -> bool:
        """False if the daemon knows all of it."""
        if message == self._told:
            return False
        # What fails is tried again, and is no reason to trouble an answer.
        with contextlib.suppress(DeltafinError, zmq.ZMQError):
            if not self._link or self._link.address != address:
                self.close()
                self._link = DaemonLink(self._home, address, most_queued=MOST_QUEUED)
            self._link.send(message)
            self._told = replace(message, routed=[])
            self._link.poll()  # Refusals must not pile up.
        return True

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()


def _feed(reference: "weakref.ref[StatusFeed]", home: Home, closed: threading.Event) -> None:
    with contextlib.closing(_Sender(home)) as sender:
        while not closed.wait(EVERY_S) and (feed := reference()) and feed.tell(sender):
            del feed  # Or this thread would keep a forgotten model alive.
