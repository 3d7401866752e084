"""The records of another host: what it has asked for, and what it holds."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from deltafin.daemon.cache.model_cache import ModelCache
from deltafin.daemon.cache.records import Holder
from deltafin.daemon.models.describing import NO_HUB
from deltafin.daemon.peers.listener import Caller, PendingSend
from deltafin.daemon.protocol.remote import Offer
from deltafin.tiers.names.origin import Hub


@dataclass(eq=False)
class Loan:
    """One host's use of one model. To the lease table, it is a client like any other."""

    offer: Offer
    model_cache: ModelCache
    used_at: float
    holder: Holder = field(default_factory=lambda: Holder(reserve=1, hub=Hub(NO_HUB)))
    callers: dict[int, list[Caller]] = field(default_factory=dict)
    """Who waits for each unit's grant."""
    users: Counter[int] = field(default_factory=Counter)
    """Each unit's requests, until their bytes have left the slot."""
    is_withdrawn: bool = False
    """The model was removed or repaired, so the host must ask for it again."""

    def finish(self, unit: int) -> None:
        self.users[unit] -= 1
        self.used_at = time.monotonic()
        if not self.users[unit]:
            del self.users[unit]
            self.model_cache.table.release(self.holder, [unit])


@dataclass(eq=False)
class Peer:
    key: str
    host: str = ""
    seen_at: float = 0.0
    waiting: deque[tuple[Caller, bytes]] = field(default_factory=deque)
    under_way: int = 0
    sends: dict[PendingSend, Callable[[], None]] = field(default_factory=dict)
    """Each with what follows when it has left."""
    loans: dict[str, Loan] = field(default_factory=dict)
    units_sent: int = 0
    bytes_sent: int = 0
