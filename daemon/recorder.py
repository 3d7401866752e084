"""Counts the routes that clients report, and saves the counts, on a thread of its own."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt

from deltafin.daemon.opening import Model
from deltafin.daemon.protocol.routes import ID, WEIGHT, Routed
from deltafin.tiers.catalog import Catalog
from deltafin.tiers.errors import DaemonError

log = logging.getLogger(__name__)

SAVE_S = 60.0
STOP_S = 3.0
MOST_WAITING = 256
"""Messages. Beyond them a drive hangs, and routes are dropped rather than piled up."""


@dataclass(frozen=True)
class Pass:
    """A `Routed` that is known to fit its model."""

    told: Routed
    ids: npt.NDArray[np.uint16]
    """[rows, layers, top_k]"""
    weights: npt.NDArray[np.float32] | None


def checked(routed: Routed, catalog: Catalog) -> Pass:
    ranges, layers = catalog.expert_ranges, routed.layers
    width = len(layers) * routed.top_k
    rows, rest = divmod(len(routed.ids), max(1, width * np.dtype(ID).itemsize))
    if not (width and rows) or rest or len(routed.weights) not in (0, 2 * len(routed.ids)):
        raise DaemonError("Routes must have whole rows of ids, and a weight for each or for none.")
    if layers != list(ranges) and (len(layers) > 1 or layers[0] not in ranges):
        raise DaemonError("Routes must be of one layer with experts, or of all in their order.")
    described = {len(routed.requests), len(routed.positions)}
    if described not in ({0}, {rows}) or any(row >= rows for row in routed.rejected):
        raise DaemonError(f"Routes name other rows than the {rows} that they have.")
    shape, experts = (rows, len(layers), routed.top_k), len(ranges[layers[0]])
    ids = np.frombuffer(routed.ids, ID).reshape(shape)
    if routed.top_k > experts or ids.max() >= experts:
        raise DaemonError(f"A layer has only {experts} experts.")
    weights = np.frombuffer(routed.weights, WEIGHT).reshape(shape) if routed.weights else None
    return Pass(routed, ids, weights)


class Recorder:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unsaved: dict[Model, float] = {}
        """When each model's counts are to be saved."""
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def add(self, model: Model, passes: list[Pass]) -> None:
        self.then(partial(self._count, model, passes))

    def save(self, model: Model) -> None:
        self.then(partial(self._save, model))

    def then(self, task: Callable[[], None]) -> None:
        """Runs `task` after all that was given before."""
        if self._tasks.qsize() < MOST_WAITING:
            self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join(STOP_S)

    def _work(self) -> None:
        while task := self._next_task():
            try:
                task()
            except Exception:
                log.exception("Routes could not be recorded")
            del task  # It would keep a model open.
        for model in list(self._unsaved):
            self._save(model)

    def _next_task(self) -> Callable[[], None] | None:
        if not self._unsaved:
            return self._tasks.get()
        model, due = next(iter(self._unsaved.items()))
        if (wait := due - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._tasks.get(timeout=wait)
        return partial(self._save, model)

    def _count(self, model: Model, passes: list[Pass]) -> None:
        self._unsaved.setdefault(model, time.monotonic() + SAVE_S)
        for (layers, _), alike in itertools.groupby(
            passes, lambda p: (p.told.layers, p.told.top_k)
        ):
            ids = np.concatenate([np.delete(p.ids, p.told.rejected, axis=0) for p in alike])
            for place, layer in enumerate(layers if len(ids) else ()):
                model.heat.add(layer, ids[:, place])

    def _save(self, model: Model) -> None:
        if self._unsaved.pop(model, None) is None:
            return
        try:
            model.heat.save()
        except FileNotFoundError:
            pass  # The model was removed.
        except OSError as error:
            log.warning("The heat of %s cannot be saved (%s).", model.manifest.name, error)
