"""Saved state: what the model has computed of recent sequences, in memory and on the disk."""

import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from deltafin.client.drafts.drafter import Drafter
from deltafin.client.kernels.kv_cache import Cache, KVCache, RecurrentState
from deltafin.client.saved.files import StateFiles, forget_removed, state_files
from deltafin.client.saved.prefix_index import Contents, PrefixMatch, SavedPiece, find, piece_of
from deltafin.client.saved.prompt_folders import forget_old
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import GIB

if TYPE_CHECKING:
    from deltafin.client.engine.engine import Engine

PIECE_POSITIONS = 256
READERS = 4
MOST_IN_MEMORY = GIB
"""Small, since a byte of pinned spine is saved on every token, and the disk has the rest."""
MOST_PIECES = 1024
TIDY_EVERY_S = 600.0
DISK_BASE, DISK_STATES = 2 * GIB, 32


class SavedStates:
    """Only the generating thread uses it. A thread of its own does the writing."""

    def __init__(self, files: StateFiles, memory: int, warn: Callable[[str], None]) -> None:
        self.size = 0
        """In memory."""
        self.key = files.key
        self._files = files
        self._cap = memory
        self._warn = warn
        self._held: OrderedDict[SavedPiece, Contents] = OrderedDict()
        self._writer = ThreadPoolExecutor(1, "deltafin-states")
        self._writes: dict[SavedPiece, Future[None]] = {}
        self._failure: str | None = None
        self._has_warned = False
        self._tidy_due = time.time() + TIDY_EVERY_S

    def close(self) -> None:
        self._writer.shutdown()
        self._report()

    def tidy(self) -> None:
        """For an idle server, which would else keep checkpoints until its next prompt."""
        if (now := time.time()) >= self._tidy_due:
            self._tidy_due = now + TIDY_EVERY_S
            forget_old(self._files.folder, now)

    def flush(self) -> None:
        """Waits until all that was saved is on the disk."""
        self._writer.submit(lambda: None).result()

    def known(self, ids: Sequence[int], caches: Sequence[Cache]) -> int:
        """How many of the ids `restore` would probably spare."""
        return self._find(ids, caches).length

    def restore(self, ids: Sequence[int], caches: Sequence[Cache]) -> int:
        """Fills empty caches with the longest known beginning of the ids, and gives its length."""
        histories, _ = _by_kind(caches)
        while not self._fill(found := self._find(ids, caches), caches, len(ids)):
            for history in histories:
                history.offset = 0
        if found.length:
            self._keep(found.pieces)
        return found.length

    def save(self, ids: Sequence[int], caches: Sequence[Cache]) -> None:
        """`caches` are those after all the ids. Only what is not yet known is copied."""
        histories, recurrents = _by_kind(caches)
        found = self._find(ids, histories)
        chain = found.pieces
        for start in range(found.length, len(ids), PIECE_POSITIONS):
            end = min(len(ids), start + PIECE_POSITIONS)
            chain.append(piece_of(ids, start, end))
            self._keep(chain, [history.export(start, end) for history in histories])
        if recurrents:
            chain.append(piece_of(ids, len(ids), len(ids)))
            arrays = [[np.ascontiguousarray(a) for a in cache.arrays] for cache in recurrents]
            self._keep(chain, None if chain[-1] in self._held else arrays)
        elif found.length == len(ids):
            self._keep(chain)

    def _find(self, ids: Sequence[int], caches: Sequence[Cache]) -> PrefixMatch:
        histories, recurrents = _by_kind(caches)
        return find([*self._held, *self._files.pieces()], ids, bool(histories), bool(recurrents))

    def _fill(self, found: PrefixMatch, caches: Sequence[Cache], room: int) -> bool:
        histories, recurrents = _by_kind(caches)
        pieces = self._read_ahead([link.piece for link in found.chain])
        for (piece, start, end), contents in zip(found.chain, pieces, strict=True):
            if not contents:
                return False
            part = slice(start - piece.start, end - piece.start)
            for history, arrays in zip(histories, contents, strict=True):
                history.restore([array[:, part] for array in arrays], room)
        if found.recurrent:
            if not (contents := self._contents(found.recurrent)):
                return False
            for cache, arrays in zip(recurrents, contents, strict=True):
                cache.arrays = tuple(arrays)
        return True

    def _read_ahead(self, pieces: list[SavedPiece]) -> Iterator[Contents | None]:
        """A few at a time: one would leave the drive idle, and all would double the state."""
        for first in range(0, len(pieces), READERS):
            with ThreadPoolExecutor(READERS) as readers:
                some = list(readers.map(self._contents, pieces[first : first + READERS]))
            yield from some

    def _contents(self, piece: SavedPiece) -> Contents | None:
        return self._held.get(piece) or self._files.read(piece)

    def _keep(self, chain: list[SavedPiece], new: Contents | None = None) -> None:
        """Makes these the most recently used, and the first the last to go. `new` is the last's."""
        self._report()
        if new:
            self._held[chain[-1]] = new
            self.size += _size(new)
        pairs = [(piece, self._held.get(piece)) for piece in chain]
        write = self._writer.submit(self._write, pairs, bool(new))
        for piece in reversed(chain):
            if piece in self._held:
                self._held.move_to_end(piece)
                self._writes[piece] = write
        while self.size > self._cap or len(self._held) > MOST_PIECES:
            piece, contents = self._held.popitem(last=False)
            self.size -= _size(contents)
            # Until then its memory is not free, and it could be found in neither place.
            self._writes.pop(piece, write).result()

    def _write(self, chain: list[tuple[SavedPiece, Contents | None]], is_new: bool) -> None:
        try:
            self._files.keep(chain, is_new)
        except OSError as error:
            self._failure = error.strerror
        except StoreError as error:
            self._failure = str(error).rstrip(".")

    def _report(self) -> None:
        if self._failure and not self._has_warned:
            self._has_warned = True
            self._warn(f"State cannot be saved to the disk ({self._failure}), so less is reused.")


def open_saved(engine: "Engine", drafter: Drafter | None) -> SavedStates | None:
    store = engine.store
    home, cap = store.settings.home, store.settings.saved_state
    forget_old(home.states, time.time())
    if cap == 0:
        return None
    forget_removed(home.states, store.folder.parent)
    share = None
    if cap is None:
        used = sum(status.st_size for _, status in state_files(home.states))
        cap = (shutil.disk_usage(home.root).free + used) // 10
        # For this model alone, or a small one would throw out what took a large one hours.
        share = DISK_BASE + DISK_STATES * engine.memory_plan.footprint.state
    must_match = [store.model.id, *engine.environment]
    must_match += [drafter.name] if drafter and drafter.start().histories else []
    digest = xxhash.xxh3_64_hexdigest("\n".join(must_match).encode())
    memory = min(MOST_IN_MEMORY, engine.memory_plan.plan.available // 32)
    warn = engine.observer.warn
    files = StateFiles(home.states, f"{store.folder.name}-{digest}", cap, warn, share)
    return SavedStates(files, memory, warn)


def _by_kind(caches: Sequence[Cache]) -> tuple[list[KVCache], list[RecurrentState]]:
    histories = [cache for cache in caches if isinstance(cache, KVCache)]
    return histories, [cache for cache in caches if isinstance(cache, RecurrentState)]


def _size(contents: Contents) -> int:
    return sum(array.nbytes for cache in contents for array in cache)
