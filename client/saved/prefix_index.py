"""Which saved pieces make up the longest known beginning of a sequence. Bookkeeping, with no I/O.

A position's history depends only on the ids up to it. So a piece serves any sequence that has its
ids, and needs no link to the piece before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from deltafin.client.arrays import Array

ID = np.dtype("<u4")

Contents = list[list[Array]]
"""A piece's arrays, for each cache of its kind."""


@dataclass(frozen=True)
class SavedPiece:
    """The history of `ids`, which begin at `start`. Without ids, KDA's state at `start`."""

    start: int
    before: bytes
    """The digest of the ids before `start`."""
    ids: bytes = b""

    @cached_property
    def name(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.before + self.ids)


class PrefixPart(NamedTuple):
    """A piece that gives the positions from `start` to `end`."""

    piece: SavedPiece
    start: int
    end: int


class PrefixMatch(NamedTuple):
    length: int
    chain: list[PrefixPart]
    recurrent: SavedPiece | None

    @property
    def pieces(self) -> list[SavedPiece]:
        """Each is of use only with those before it."""
        return [link.piece for link in self.chain] + ([self.recurrent] if self.recurrent else [])


def piece_of(ids: Sequence[int], start: int, end: int) -> SavedPiece:
    array = np.array(ids[:end], ID)
    return SavedPiece(start, xxhash.xxh3_128_digest(array[:start].data), array[start:].tobytes())


def find(
    pieces: Iterable[SavedPiece], ids: Sequence[int], histories: bool, recurs: bool
) -> PrefixMatch:
    """The flags say which kinds of state the model has."""
    array = np.array(ids, ID)
    pieces = [piece for piece in pieces if piece.start <= len(array)]
    digests = {
        start: xxhash.xxh3_128_digest(array[:start].data) for start in {p.start for p in pieces}
    }
    fitting = [piece for piece in pieces if piece.before == digests[piece.start]]
    chain = _chain({piece: _reach(piece, array) for piece in fitting if piece.ids})
    length = (chain[-1].end if chain else 0) if histories else len(array)
    if not recurs:
        return PrefixMatch(length, chain, None)
    states = [piece for piece in fitting if not piece.ids and piece.start <= length]
    if not states:
        return PrefixMatch(0, [], None)
    last = max(states, key=lambda piece: piece.start)
    chain = [link._replace(end=min(link.end, last.start)) for link in chain]
    return PrefixMatch(last.start, [link for link in chain if link.start < link.end], last)


def _reach(piece: SavedPiece, ids: Array) -> int:
    ours = ids[piece.start : piece.start + len(piece.ids) // ID.itemsize]
    differing = np.flatnonzero(ours != np.frombuffer(piece.ids, ID)[: len(ours)])
    return piece.start + (int(differing[0]) if len(differing) else len(ours))


def _chain(reaches: dict[SavedPiece, int]) -> list[PrefixPart]:
    chain: list[PrefixPart] = []
    end = 0
    while usable := [piece for piece, reach in reaches.items() if piece.start <= end < reach]:
        piece = max(usable, key=reaches.__getitem__)
        chain.append(PrefixPart(piece, end, reaches[piece]))
        end = reaches[piece]
    return chain
