"""A model's history: each expert's heat, what followed what, and the traces counted in them."""

import contextlib
import logging
import secrets
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog.units import Catalog, read_array
from deltafin.tiers.system.files import atomic_file, check_version
from deltafin.warmer.follows import FollowCounts, Scores
from deltafin.warmer.traces.bookmarks import Bookmarks, Trail
from deltafin.warmer.traces.lines import Stream
from deltafin.warmer.traces.records import Ids, TraceRows

log = logging.getLogger(__name__)

VERSION = 1
HEAT = "heat.npz"
FOLLOWS = "follows.npz"
HALF_LIFE = 8192
"""In tokens, so that a machine that is switched off forgets nothing."""
FOLLOWS_BYTES_PER_S = 40_000
"""Spares the drive: K3's counts are written at most twice an hour, and at the end."""


class _Sources(msgspec.Struct):
    origin: str
    trails: list[Trail]


class Heat:
    """How often each expert was used, with older uses counting less.

    Any thread may call it. One that reads `values` sees at worst a layer half updated.
    """

    def __init__(self, catalog: Catalog, model_folder: Path) -> None:
        ranges = catalog.expert_ranges
        self._rows = {layer: row for row, layer in enumerate(ranges)}
        self._folder = model_folder
        experts = max(map(len, ranges.values()), default=0)
        self.values: Scores = np.zeros((len(ranges), experts), np.float32)
        """[layers with experts, experts]. Flattened, it is in the order of their units."""
        self.origin = secrets.token_hex(4)
        """Marks the trace records that were counted as they were written."""
        self._bookmarks = Bookmarks([])
        self._follows = FollowCounts(*self.values.shape)
        self._unsaved: set[str] = set()
        self._follows_saved_at = time.monotonic()
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        if saved := _read(model_folder / HEAT, self.values):
            self.values = saved["values"]
            with contextlib.suppress(KeyError, msgspec.DecodeError):
                sources = msgspec.json.decode(saved["sources"].tobytes(), type=_Sources)
                self.origin, self._bookmarks = sources.origin, Bookmarks(sources.trails)
        if saved := _read(model_folder / FOLLOWS, self._follows.counts):
            self._follows.counts = saved["values"]

    @property
    def is_changed(self) -> bool:
        return bool(self._unsaved)

    def add(self, layer: int, ids: Ids, before: Ids | None = None) -> None:
        """`ids` is [tokens, top_k], and `before` the same tokens' in the expert layer before."""
        place = self._rows[layer]
        row = self.values[place]
        with self._lock:
            row *= 0.5 ** (len(ids) / HALF_LIFE)
            row += np.bincount(ids.ravel(), minlength=len(row))
            self._unsaved.add(HEAT)
            if place and before is not None and len(before) == len(ids):
                self._follows.add(place - 1, before, ids)
                self._unsaved.add(FOLLOWS)

    def raise_to(self, uses: Ids) -> None:
        """Makes each expert at least as hot as a trace says. Doing so twice changes nothing."""
        with self._lock:
            # A long trace must not outweigh all that heat can ever reach.
            scale = min(1.0, HALF_LIFE / max(1, int(uses.max())))
            np.maximum(self.values, uses * scale, out=self.values, casting="same_kind")
            self._unsaved.add(HEAT)

    def resume(self, stream: Stream) -> Trail:
        """The marks of what has been counted of a trace. For the thread that takes traces in."""
        known = list(self._bookmarks.trails)
        trail = self._bookmarks.find(stream)
        if trail and trail not in known:
            self._unsaved.add(HEAT)
        return trail

    def take_in(self, rows: TraceRows, old: Trail, new: Trail) -> None:
        """Counts a part of a trace and moves its bookmark, which is saved with the counts."""
        tokens = np.bincount(rows.layers, minlength=len(self.values))
        uses, paired = count_uses(rows, self.values.shape), np.flatnonzero(rows.before >= 0)
        with self._lock:
            self.values *= 0.5 ** (tokens[:, None] / HALF_LIFE)
            self.values += uses
            self._bookmarks.replace(old, new)
            self._unsaved.add(HEAT)
        for first in range(0, len(paired), 512):  # In parts, so that `add` never waits long.
            part = paired[first : first + 512]
            before = rows.ids[rows.before[part]]
            with self._lock:
                self._follows.add(rows.layers[part, None] - 1, before, rows.ids[part])
                self._unsaved.add(FOLLOWS)

    def likely(self, layer: int, ids: Ids) -> Scores:
        """For each expert of the next layer, the chance that one of these tokens uses it."""
        place = self._rows[layer]
        if place + 1 == len(self.values):
            return np.zeros(self.values.shape[1], np.float32)
        return self._follows.likely(place, ids, self.values[place + 1])

    def save(self, is_last: bool = True) -> None:
        """Raises OSError, also where the model has been removed."""
        with self._saving:
            with self._lock:
                values, sources = self.values.copy(), _Sources(self.origin, self._bookmarks.trails)
                self._unsaved.discard(HEAT)
            self._write(HEAT, values, sources=np.frombuffer(msgspec.json.encode(sources), np.uint8))
            counts, now = self._follows.counts, time.monotonic()
            is_due = (now - self._follows_saved_at) * FOLLOWS_BYTES_PER_S >= counts.nbytes
            if FOLLOWS in self._unsaved and (is_last or is_due):
                self._unsaved.discard(FOLLOWS)
                self._follows_saved_at = now
                self._write(FOLLOWS, counts)

    def _write(self, name: str, values: npt.NDArray[Any], **more: Any) -> None:
        try:
            # Saved while a chat runs, and only a hint, so it is not worth a full flush.
            with atomic_file(self._folder / name, is_durable=False) as file:
                np.savez(file, version=VERSION, values=values, **more)
        except OSError:
            self._unsaved.add(name)
            raise


def count_uses(rows: TraceRows, shape: tuple[int, ...]) -> npt.NDArray[np.intp]:
    """[layers with experts, experts]"""
    cells = rows.layers[:, None] * shape[1] + rows.ids
    return np.bincount(cells.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


def _read(path: Path, like: npt.NDArray[Any]) -> dict[str, npt.NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            version = int(read_array(archive, "version"))
            if version <= VERSION:
                names = (name.removesuffix(".npy") for name in archive.namelist())
                saved = {name: read_array(archive, name) for name in names}
                if (saved["values"].shape, saved["values"].dtype) != (like.shape, like.dtype):
                    raise ValueError("it is another model's")
                return saved
    except FileNotFoundError:
        return {}
    except Exception as error:  # A damaged archive fails in many ways, and heat is only a hint.
        log.warning("%s cannot be read (%s), so it starts anew.", path, error)
        return {}
    check_version(path, version, VERSION)
    return {}
