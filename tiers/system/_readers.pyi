"""Threads that read and checksum units without the GIL. Use `direct_reads.new_readers`."""

from typing import Any

from deltafin.tiers.system.direct_reads import Move

class Read: ...

class Readers:
    """A `Read` may be given only to the `Readers` that made it."""

    def __init__(self, xxh3: tuple[int, ...], alignment: int, bell: int, /) -> None:
        """`xxh3` has the addresses of xxHash's calls. A byte goes to `bell` when reads are over."""

    def resize(self, threads: int, /) -> None: ...
    def submit(
        self,
        tag: object,
        urgency: int,
        slot: memoryview,
        moves: list[Move],
        starts: list[int],
        lengths: list[int],
        /,
    ) -> Read:
        """Urgency 0 goes first and 3 last. The checksum is of those stretches of the slot."""

    def wake(self) -> None:
        """What was submitted may wait until this is called."""

    def hurry(self, read: Read, urgency: int, /) -> None: ...
    def cancel(self, read: Read, /) -> bool:
        """Drops a read if it has not begun."""

    def is_running(self, read: Read, /) -> bool: ...
    def abandon(self, read: Read, /) -> bool:
        """If it is running, another thread takes its thread's place. `take` still gives it."""

    def take(self) -> list[tuple[Any, int | None]]:
        """The tag of each read that is over, and its checksum, or None if it failed."""
