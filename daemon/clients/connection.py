"""One client as the daemon knows it, and what it has yet to be told."""

from dataclasses import dataclass, field
from typing import BinaryIO

from deltafin.daemon.cache.model_cache import ModelCache
from deltafin.daemon.cache.records import Holder
from deltafin.daemon.cache.segments import Segments
from deltafin.daemon.clients.routes import Tracing
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.protocol import Progress, Reply, Update
from deltafin.daemon.protocol.activity import Activity, TimeShares

MOST_NOTES = 8
MOST_REPLIES = 64
"""Waiting for one client, beyond what its socket holds."""


@dataclass(eq=False)
class ClientConnection:
    """One client, from its `open` until it closes or dies."""

    identity: bytes
    lock: BinaryIO
    """The file that the client locks. Kept open, so that deleting it does not look like death."""
    name: str
    job: JobContext | None = None
    model_cache: ModelCache | None = None
    tracing: Tracing | None = None
    holder: Holder = field(default_factory=Holder)
    outbox: list[Reply] = field(default_factory=list)
    unmap: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    noted: set[str] = field(default_factory=set)
    is_void: bool = False
    requests: list[Activity] = field(default_factory=list)
    load: TimeShares | None = None

    @property
    def pid(self) -> int | None:
        pid = self.identity.partition(b"-")[0]
        return int(pid) if pid.isdigit() and len(pid) < 10 else None

    def tell(self, reply: Reply) -> None:
        # A client that does not read gets only the latest progress, and in the end of all kinds.
        outbox, kind = self.outbox, type(reply)
        if kind is Progress and outbox and type(outbox[-1]) is kind:
            outbox.pop()
        elif len(outbox) >= MOST_REPLIES:
            alike = [place for place, earlier in enumerate(outbox) if type(earlier) is kind]
            if alike:
                del outbox[alike[0]]
        outbox.append(reply)

    def note(self, warning: str) -> None:
        if warning not in self.noted and len(self.noted) < MOST_NOTES:
            self.noted.add(warning)
            self.notes.append(warning)

    def next_reply(self, segments: Segments) -> Reply | None:
        # News piles up in the holder, where it is bounded, while the client does not read.
        if not self.outbox and (update := self._update(segments)):
            self.outbox.append(update)
        return self.outbox[0] if self.outbox else None

    def _update(self, segments: Segments) -> Update | None:
        holder = self.holder
        news = holder.grants, holder.failures, holder.recalls, self.unmap, self.notes
        if not any(news):
            return None
        grants = list(holder.grants.values())
        mappings = (segments.introduce(grant.segment, self.identity) for grant in grants)
        update = Update(
            [mapping for mapping in mappings if mapping],
            grants,
            list(holder.failures.values()),
            list(holder.recalls),
            list(self.unmap),
            list(self.notes),
        )
        for told in news:
            told.clear()
        return update
