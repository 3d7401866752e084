"""A model's vision tower: its preprocessor's config and its tensors, fetched at first use."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.observer import Observer
from deltafin.client.store.client import StoreClient
from deltafin.daemon.protocol.jobs import FetchTower
from deltafin.tiers.catalog.units import Catalog, Tensor
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.installed.registry import parse_config
from deltafin.tiers.installed.tower import PREPROCESSOR, check_has_tower
from deltafin.tiers.names.addresses import is_hosted

LOADING = "Loading the vision tower"


class _Described(NamedTuple):
    id: str
    edition: str
    catalog: Catalog
    preprocessor: dict[str, Any]


class Tower:
    """It costs nothing until it is used. Any thread may use it."""

    def __init__(self, store: StoreClient, observer: Observer) -> None:
        self._store, self._observer = store, observer
        self._known: _Described | None = None
        self._lock = threading.Lock()

    def preprocessor_config(self) -> dict[str, Any]:
        return self._described().preprocessor

    def listed(self) -> list[Tensor]:
        """Its tensors' names, types and shapes, which need no weights."""
        return self._described().catalog.tensors

    @property
    def size(self) -> int:
        return self._described().catalog.total_bytes

    @property
    def edition(self) -> str:
        """Changes whenever its bytes may have, which the model's own id does not show."""
        return self._described().edition

    def fetch(self) -> None:
        """Has the daemon download what is absent. A call that was cut short is resumed."""
        self._described()
        settings, origin = self._store.settings, self._store.origin
        if not (origin.is_folder or is_hosted(origin.name)):
            done = run_job(settings, FetchTower(open_request(settings, origin)), self._observer)
            for line in done.lines:
                self._observer.inform(line)
            for line in done.problems:
                self._observer.warn(line)

    def tensors(self) -> Iterator[tuple[Tensor, Array]]:
        """Each whole, in memory of its own. No lease is held between them."""
        self.fetch()
        with self._opened() as store:
            if store.model.id != self._described().id:
                raise self._changed()
            store.reserve(1, experts_only=True)
            catalog, begun, done = store.catalog, dict[Tensor, Array](), 0
            for unit in range(len(catalog)):
                self._observer.progress(LOADING, done, catalog.total_bytes)
                whole = _copy(store, unit, begun)
                done += store.sizes[unit]
                while whole:
                    yield whole[0], begun.pop(whole.pop(0))
            self._observer.progress(LOADING, done, done)

    def _described(self) -> _Described:
        with self._lock:
            if not self._known:
                with self._opened() as store:
                    config = parse_config((store.folder / PREPROCESSOR).read_bytes(), PREPROCESSOR)
                    model = store.model
                    self._known = _Described(model.id, model.tower_edition, store.catalog, config)
            return self._known

    @contextlib.contextmanager
    def _opened(self) -> Iterator[StoreClient]:
        model = self._store
        check_has_tower(model.folder, model.origin.name)
        settings = dataclasses.replace(
            model.settings, spine="original", prefetch=False, trace="off", warnings=()
        )
        try:
            opened = StoreClient(settings, model.origin, self._observer, is_tower=True)
        except ModelError as error:
            if not is_hosted(model.origin.name):
                raise
            # It passes once that host has the tower, so no image is left out for it.
            raise StoreError(str(error)) from error
        with contextlib.closing(opened) as store:
            if not store.model.id.startswith(model.folder.name):
                raise self._changed()
            for note in store.model.notes:
                self._observer.warn(note)
            yield store

    def _changed(self) -> ModelError:
        return ModelError(f"{self._store.origin.name} changed while in use: load it again.")


def _copy(store: StoreClient, unit: int, begun: dict[Tensor, Array]) -> list[Tensor]:
    """Adds the unit's rows to their tensors, and gives those that are now whole."""
    whole = []
    for (lease,) in store.arrivals([unit]):
        views = store.tensors(lease)
        for tensor, row, rows, _, _ in store.catalog.pieces_of(unit):
            if not row:
                begun[tensor] = np.empty(tensor.shape, DTYPES[tensor.dtype])
            target = np.atleast_1d(begun[tensor])
            target[row : row + rows] = views[tensor.name]
            if row + rows == len(target):
                whole.append(tensor)
    return whole
