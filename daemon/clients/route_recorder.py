"""Counts the routes that clients report, and saves the counts, on a thread of its own."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from deltafin.daemon.clients.routes import RoutedPass, Tracing
from deltafin.daemon.models.open_model import OpenModel

log = logging.getLogger(__name__)

SAVE_S = 60.0
STOP_S = 3.0
MOST_WAITING = 256
"""Messages. Beyond them a drive hangs, and routes are dropped rather than piled up."""


class RouteRecorder:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unsaved: dict[OpenModel, float] = {}
        """When each model's counts are to be saved."""
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def add(self, model: OpenModel, passes: list[RoutedPass], tracing: Tracing | None) -> None:
        if self._tasks.qsize() < MOST_WAITING:
            self.then(partial(self._count, model, passes))
            if tracing:
                self.then(partial(tracing.write, model, passes))
        elif tracing:
            tracing.problem = "The trace lacks some records, since the daemon's drive is too slow."

    def save(self, model: OpenModel) -> None:
        self.then(partial(self._save, model))

    def then(self, task: Callable[[], object]) -> None:
        """Runs `task` after all that was given before."""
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

    def _next_task(self) -> Callable[[], object] | None:
        if not self._unsaved:
            return self._tasks.get()
        model, due = next(iter(self._unsaved.items()))
        if (wait := due - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._tasks.get(timeout=wait)
        return partial(self._save, model, is_last=False)

    def _count(self, model: OpenModel, passes: list[RoutedPass]) -> None:
        self._unsaved.setdefault(model, time.monotonic() + SAVE_S)
        for (layers, _), alike in itertools.groupby(
            passes, lambda p: (p.told.layers, p.told.top_k)
        ):
            ids = np.concatenate([np.delete(p.ids, p.told.rejected, axis=0) for p in alike])
            for place, layer in enumerate(layers if len(ids) else ()):
                model.heat.add(layer, ids[:, place], ids[:, place - 1] if place else None)

    def _save(self, model: OpenModel, is_last: bool = True) -> None:
        self._unsaved.pop(model, None)
        try:
            if model.heat.is_changed:
                model.heat.save(is_last)
            if model.heat.is_changed:  # The larger counts wait for a later time.
                self._unsaved[model] = time.monotonic() + SAVE_S
        except FileNotFoundError:
            pass  # The model was removed.
        except OSError as error:
            log.warning("The heat of %s cannot be saved (%s).", model.manifest.name, error)
