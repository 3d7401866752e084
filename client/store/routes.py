"""The experts that a model's routers chose, and their way to the daemon."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deltafin.client.arrays import Array
from deltafin.daemon.protocol import LARGEST_REQUEST
from deltafin.daemon.protocol.routes import ID, WEIGHT, Record, Routed
from deltafin.daemon.settings import Settings

BATCH_S = 0.5
MESSAGE_BYTES = LARGEST_REQUEST // 4
"""Two parts may share a message, and the encoding adds a third."""
ROW_BYTES = 32
"""The most that a row's request, position and mark take."""
MOST_WAITING = 4096
"""Parts that are kept while there is no daemon."""


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that each of some tokens went through. Indexing selects tokens."""

    layers: list[int]
    """The layers that have experts."""
    ids: Array
    """[tokens, layers, top_k], best first."""
    weights: Array
    """What each of those experts' outputs was multiplied by."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Sequence[int] | Array) -> "Routes":
        index = rows if isinstance(rows, slice | np.ndarray) else list(rows)
        return Routes(self.layers, self.ids[index], self.weights[index])

    @staticmethod
    def join(parts: Sequence["Routes"]) -> "Routes":
        if not parts:
            return Routes([], np.zeros((0, 0, 0), ID), np.zeros((0, 0, 0), WEIGHT))
        ids, weights = [part.ids for part in parts], [part.weights for part in parts]
        return Routes(parts[0].layers, np.concatenate(ids), np.concatenate(weights))


class Outbox:
    """Gathers passes, so that the daemon is woken for them about twice a second."""

    def __init__(self, settings: Settings) -> None:
        self.is_used = False
        self._trace = settings.trace, settings.trace_path
        self._interval = 0.0 if settings.trace == "sync" else BATCH_S
        self._waiting: deque[Routed] = deque(maxlen=MOST_WAITING)
        self._steps = 0
        self._due = 0.0

    def add(
        self,
        routes: Routes,
        requests: Sequence[int],
        positions: Sequence[int],
        kept: Sequence[bool] | None,
    ) -> None:
        self.is_used = True
        rows, layers, top_k = routes.ids.shape
        most = max(1, MESSAGE_BYTES // (6 * layers * top_k + ROW_BYTES))
        for first in range(0, rows, most):
            part = slice(first, first + most)
            routed = Routed(
                routes.layers,
                top_k,
                routes.ids[part].astype(ID).tobytes(),
                routes.weights[part].astype(WEIGHT).tobytes() if len(requests) else b"",
                self._steps,
                [int(request) for request in requests[part]],
                [int(position) for position in positions[part]],
                [] if kept is None else [row for row, ok in enumerate(kept[part]) if not ok],
            )
            self._waiting.append(routed)
        self._steps += 1

    def send(self, send: Callable[[Record], None], only_if_due: bool = False) -> None:
        now = time.monotonic()
        if only_if_due and now < self._due and len(self._waiting) < MOST_WAITING // 2:
            return
        while self._waiting:
            self._due = now + self._interval
            passes, size = [], 0
            while self._waiting and size < MESSAGE_BYTES:
                passes.append(routed := self._waiting.popleft())
                size += len(routed.ids) + len(routed.weights) + 3 * len(routed.layers)
                size += ROW_BYTES * (1 + len(routed.requests))
            send(Record(passes, *self._trace))
