"""Answers other hosts from this daemon's cache, each within its credit."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import xxhash

from deltafin.daemon.cache.cache import Cache
from deltafin.daemon.hosting.offers import Declined
from deltafin.daemon.hosting.peers import Loan, Peer
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.peers.listener import Caller, Listener
from deltafin.daemon.protocol import Grant, Refused, Reserve, Unknown, Urgency
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.protocol.remote import FetchFile, FetchUnit, Look, Offer, Parcel, RemoteReply
from deltafin.daemon.protocol.status import RemoteReport
from deltafin.daemon.protocol.wire import decode_remote_request
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError, DeltafinError

log = logging.getLogger(__name__)

CREDIT = 8
"""A host's requests that are being read or sent at one time, over all its connections."""
MOST_WAITING = 64
REQUESTS_PER_TURN = 64
STALL_S = 15.0
"""A connection that takes nothing for this long is cut, which frees its slot."""
LOAN_S = 30.0
"""A model that a host has not read for this long no longer has a slot reserved for it."""

FAILED = "The daemon could not read this: see its log there."

Result = TypeVar("Result")


class PeerServer:
    """Every request that is begun takes one credit, which returns when its one answer has left."""

    def __init__(
        self,
        listener: Listener,
        cache: Cache,
        make_offer: Callable[[Look], tuple[OpenModel, Offer]],
        on_use: Callable[[], None],
    ) -> None:
        self.listener = listener
        self._cache = cache
        self._make_offer = make_offer
        self._on_use = on_use
        self._peers: dict[str, Peer] = {}
        self._is_closed = False

    @property
    def is_sending(self) -> bool:
        return any(peer.sends for peer in self._peers.values())

    def close(self) -> None:
        self._is_closed = True
        self.listener.close()
        for peer in self._peers.values():
            for loan in list(peer.loans.values()):
                self._end(peer, loan)

    def withdraw(self, model: OpenModel) -> None:
        for peer in self._peers.values():
            for loan in peer.loans.values():
                loan.is_withdrawn |= loan.model_cache.model.manifest == model.manifest

    def receive(self) -> None:
        for _ in range(REQUESTS_PER_TURN):
            if not (message := self.listener.receive()):
                return
            caller, data = message
            peer = self._peers.setdefault(caller.key, Peer(caller.key))
            peer.host, peer.seen_at = (caller.peer or (peer.host,))[0], time.monotonic()
            if len(peer.waiting) < MOST_WAITING and data is not None:
                peer.waiting.append((caller, data))
            else:
                caller.cut()

    def begin(self) -> None:
        """Takes back the credit of what has left, and spends it. The caches must serve next."""
        now, allowed = time.monotonic(), self.listener.authenticator.names
        for peer in self._peers.values():
            for sending in [each for each in peer.sends if each.is_done(now)]:
                peer.sends.pop(sending)()
                peer.under_way -= 1
            while peer.waiting and peer.under_way < CREDIT:
                caller, data = peer.waiting.popleft()
                if caller.key not in allowed:  # Revoked since it connected.
                    caller.cut()
                    continue
                peer.under_way += 1
                try:
                    self._begin(peer, caller, data)
                except Exception as error:
                    self._refuse(peer, caller, error)

    def deliver(self) -> None:
        """Sends what the lease tables have granted."""
        for peer in self._peers.values():
            for loan in peer.loans.values():
                holder = loan.holder
                grants, failed = list(holder.grants.values()), list(holder.failures)
                for news in (holder.grants, holder.failures, holder.recalls):
                    news.clear()
                for grant in grants:
                    self._send_unit(peer, loan, grant)
                for unit in failed:
                    for caller in loan.callers.pop(unit, ()):
                        refusal = Refused.of(Declined(FAILED))
                        self._answer(peer, caller, refusal, then=partial(loan.finish, unit))

    def tick(self, now: float) -> None:
        """Timers are safe here, since the other host computes on its own copy."""
        self.listener.authenticator.refresh()
        for peer in self._peers.values():
            for sending in peer.sends:
                if not sending.is_done(now) and now - sending.moved_at > STALL_S:
                    log.warning("%s has stopped reading, so its connection is cut", peer.host)
                    sending.moved_at = now
                    sending.caller.cut()
            for loan in list(peer.loans.values()):
                if not loan.users and now - loan.used_at > LOAN_S:
                    self._end(peer, loan)

    def report(self) -> list[RemoteReport]:
        names = self.listener.authenticator.names
        return [
            RemoteReport(
                name=names[peer.key],
                host=peer.host,
                models=sorted({loan.offer.name for loan in peer.loans.values()}),
                units_sent=peer.units_sent,
                bytes_sent=peer.bytes_sent,
                under_way=peer.under_way,
                idle_s=round(time.monotonic() - peer.seen_at, 1),
            )
            for peer in self._peers.values()
            if peer.key in names
        ]

    def _begin(self, peer: Peer, caller: Caller, data: bytes) -> None:
        try:
            release, request = decode_remote_request(data)
        except DeltafinError:
            raise Declined(
                f"Other hosts can only read installed models, as release {RELEASE} asks for them."
            ) from None
        if release != RELEASE:
            raise Declined(f"The daemon there is release {RELEASE}: use one on both hosts.")
        if isinstance(request, Look):
            self._work(peer, caller, partial(self._make_offer, request), self._lend)
        elif not (loan := peer.loans.get(request.loan)) or loan.is_withdrawn:
            self._answer(peer, caller, Unknown())
        elif isinstance(request, FetchFile):
            if request.name not in loan.offer.files:
                raise Declined("That is none of the model's files.")
            path = loan.model_cache.model.folder / request.name
            self._work(peer, caller, path.read_bytes, self._send_file)
        else:
            self._want(loan, caller, request)

    def _want(self, loan: Loan, caller: Caller, request: FetchUnit) -> None:
        model, unit = loan.model_cache.model, request.unit
        if unit >= len(model.catalog):
            raise Declined(f"The model has only {len(model.catalog)} units.")
        if not model.source.is_local(unit):
            raise Declined(
                f"Unit {model.catalog.key(unit)} is not on the drives, and other hosts cause no "
                "downloads: run `deltafin setup --full` for this model there."
            )
        self._on_use()
        if model.catalog.kinds[unit] is Kind.MATRIX and not loan.model_cache.pins:
            loan.model_cache.prepare(for_spine=True)
            self._cache.rebalance()
        loan.model_cache.table.want(loan.holder, [unit], 0, Urgency.NOW)
        loan.callers.setdefault(unit, []).append(caller)
        loan.users[unit] += 1

    def _work(
        self,
        peer: Peer,
        caller: Caller,
        work: Callable[[], Result],
        then: Callable[[Peer, Caller, Result], None],
    ) -> None:
        """On a thread of its own, since a drive can hang."""

        def finish(action: Callable[[], None]) -> None:
            try:
                if not self._is_closed:
                    action()
            except Exception as error:
                self._refuse(peer, caller, error)

        def run() -> None:
            try:
                action = partial(then, peer, caller, work())
            except Exception as error:
                action = partial(self._refuse, peer, caller, error)
            self._cache.resources.post(partial(finish, action))

        threading.Thread(target=run, daemon=True).start()

    def _lend(self, peer: Peer, caller: Caller, made: tuple[OpenModel, Offer]) -> None:
        cache, (model, offer) = self._cache, made
        self._on_use()
        if not (loan := peer.loans.get(offer.loan)):
            loan = Loan(offer, cache.for_model(model, packs=True), time.monotonic())
            try:
                reserve = Reserve(1, experts_only=True)
                cache.admit(_client(peer, loan), loan.model_cache, 1, reserve)
                loan.model_cache.table.holders.append(loan.holder)
            except BudgetError as error:
                raise Declined("The daemon's cache is too small: raise its --memory.") from error
            finally:
                cache.rebalance()
            peer.loans[offer.loan] = loan
            log.info("%s reads %s", peer.host, offer.name)
        loan.used_at, loan.is_withdrawn = time.monotonic(), False
        self._answer(peer, caller, offer)

    def _end(self, peer: Peer, loan: Loan) -> None:
        del peer.loans[loan.offer.loan]
        loan.model_cache.table.leave(loan.holder)
        self._cache.forget(_client(peer, loan))
        self._cache.rebalance()

    def _send_file(self, peer: Peer, caller: Caller, data: bytes) -> None:
        parcel = Parcel([len(data)], xxhash.xxh3_64_intdigest(data))
        self._answer(peer, caller, parcel, [memoryview(data)])

    def _send_unit(self, peer: Peer, loan: Loan, grant: Grant) -> None:
        model = loan.model_cache.model
        extents = model.catalog.extents_of(grant.unit)
        if grant.is_packed:
            extents = [model.source.packing.extent_of(grant.unit)]
        slot = self._cache.resources.segments.view(grant.segment, grant.offset, grant.size)
        lengths = [extent.length for extent in extents]
        parcel = Parcel(lengths, payload.checksum(slot, grant.starts, extents), grant.is_packed)
        views = [slot[at : at + length] for at, length in zip(grant.starts, lengths, strict=True)]
        for caller in loan.callers.pop(grant.unit, ()):
            self._answer(peer, caller, parcel, views, partial(loan.finish, grant.unit))
            peer.units_sent += 1
            peer.bytes_sent += sum(lengths)

    def _refuse(self, peer: Peer, caller: Caller, error: Exception) -> None:
        if not isinstance(error, Declined):
            is_expected = isinstance(error, DeltafinError | OSError)
            trace = None if is_expected else error
            log.warning("A request of %s failed: %s", peer.host, error, exc_info=trace)
            error = Declined(FAILED)
        self._answer(peer, caller, Refused.of(error))

    def _answer(
        self,
        peer: Peer,
        caller: Caller,
        reply: RemoteReply,
        extents: Iterable[memoryview] = (),
        then: Callable[[], None] = lambda: None,
    ) -> None:
        peer.sends[self.listener.send(caller, reply, extents)] = then


def _client(peer: Peer, loan: Loan) -> bytes:
    return f"{peer.key} {loan.offer.loan}".encode()
