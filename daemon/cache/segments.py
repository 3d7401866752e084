"""The life of each shared-memory segment, from its recorded name to its last unmapping."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from deltafin.daemon.protocol import Mapping
from deltafin.tiers.memory import shared_memory
from deltafin.tiers.system.files import open_private

_RECORD = re.compile(rb"1 ([0-9a-f]+) (\d{9})\n")  # Version, epoch, segments made.
MOST_LEFT = 200_000
"""Weeks of a cache that never rests. A damaged count must not hold up the start."""


@dataclass(eq=False)
class SharedSegment:
    mapping: Mapping
    segment: shared_memory.Segment | None
    """None once it is closed, while clients still map it."""
    mapped_by: set[bytes] = field(default_factory=set)


class Segments:
    def __init__(self, record: Path, epoch: str) -> None:
        self._epoch = epoch
        self._made = 0
        self._record = open_private(str(record), os.O_RDWR | os.O_CREAT)
        self._all: dict[int, SharedSegment] = {}
        self.used = 0
        """Bytes, which a closed segment keeps until its last client has unmapped it."""
        # Segments outlive a crash, and macOS cannot list them.
        if left := _RECORD.match(os.pread(self._record, 64, 0)):
            for number in range(min(int(left[2]), MOST_LEFT)):
                shared_memory.unlink(_name(left[1].decode(), number))

    def make(self, size: int) -> int:
        number, name = self._made, _name(self._epoch, self._made)
        self._made += 1
        with contextlib.suppress(OSError):
            os.pwrite(self._record, f"1 {self._epoch} {self._made:09}\n".encode(), 0)
        segment = shared_memory.Segment(name, size)
        self._all[number] = SharedSegment(Mapping(number, segment.address, name, size), segment)
        self.used += size
        return number

    def view(self, number: int, offset: int, size: int) -> memoryview:
        segment = self._all[number].segment
        assert segment is not None
        return segment.view[offset : offset + size]

    def introduce(self, number: int, client: bytes) -> Mapping | None:
        """How to map a segment, unless the client was told before."""
        shared = self._all[number]
        if client in shared.mapped_by:
            return None
        shared.mapped_by.add(client)
        return shared.mapping

    def close(self, number: int) -> set[bytes]:
        """Closes a segment with nothing in it. Returns the clients that must unmap it."""
        shared = self._all[number]
        assert shared.segment is not None
        shared.segment.close()
        shared.segment = None
        self._forget_if_free(number)
        return shared.mapped_by

    def unmapped(self, client: bytes, numbers: list[int] | None = None) -> None:
        """Notes that a client has unmapped some segments, or all."""
        for number in list(self._all) if numbers is None else numbers:
            if number in self._all:
                self._all[number].mapped_by.discard(client)
                self._forget_if_free(number)

    def unlink_all(self) -> None:
        """Reads may still be writing, so the mappings are left to the process's end."""
        for shared in self._all.values():
            shared_memory.unlink(shared.mapping.name)
        os.close(self._record)

    def _forget_if_free(self, number: int) -> None:
        shared = self._all[number]
        if shared.segment is None and not shared.mapped_by:
            self.used -= self._all.pop(number).mapping.size


def _name(epoch: str, number: int) -> str:
    return f"/deltafin-{epoch}-{number:x}"  # macOS allows 31 bytes.
