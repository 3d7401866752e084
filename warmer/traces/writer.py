"""Appends records to a trace file, without ever holding up or failing an answer."""

import errno
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt

from deltafin.tiers.system.files import open_private, sync
from deltafin.tiers.system.mounts import absent_volume
from deltafin.warmer.traces.records import VERSION, Ids
from deltafin.warmer.traces.router_shape import RouterShape

log = logging.getLogger(__name__)

MOST_WAITING = 32 << 20
BUFFERED_S = 0.5
CLOSING_S = 5.0


class TraceWriter:
    def __init__(self, path: Path, is_synced: bool = False, parents: bool = False) -> None:
        """`parents` also makes the folders above the file's own."""
        self.path = path
        self.failure: str | None = None
        """Why records were last dropped, as a sentence for the user."""
        self._is_synced, self._parents = is_synced, parents
        self._lines: deque[bytes] = deque()
        self._queued = self._taken = 0
        self._is_due = threading.Event()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trace", daemon=True)
        self._thread.start()

    def write(
        self,
        routing: RouterShape,
        origin: str,
        *,
        request: str,
        step: int,
        layer: int,
        position: int,
        ids: Ids,
        weights: npt.NDArray[np.floating] | None = None,
        rejected: Sequence[int] = (),
    ) -> None:
        """`ids` and `weights` are [rows, top_k], and `position` is the first row's. One thread."""
        if self._queued - self._taken > MOST_WAITING:
            self._fail("the drive does not keep up")
            return
        record: dict[str, object] = {"step": step, "layer": layer, "ids": ids.ravel().tolist()}
        if weights is not None:
            record["w"] = weights.astype(np.float64).round(5).ravel().tolist()
        record |= {"version": VERSION, "model": routing.name, "config": routing.config}
        record |= {"origin": origin, "request": request, "position": position}
        if len(rejected):
            record["rejected"] = [int(row) for row in rejected]
        line = msgspec.json.encode(record) + b"\n"
        self._queued += len(line)
        self._lines.append(line)
        self._is_due.set()

    def close(self) -> None:
        self._is_closed.set()
        self._is_due.set()
        self._thread.join(CLOSING_S)

    def _run(self) -> None:
        while self._lines or not self._is_closed.is_set():
            if not self._lines:
                self._is_due.wait()
            if not self._is_synced:
                self._is_closed.wait(BUFFERED_S)
            self._is_due.clear()
            data = b"".join(self._lines.popleft() for _ in range(len(self._lines)))
            try:
                if data:
                    self._append(data)
            except OSError as error:
                self._fail(error.strerror or str(error))
            self._taken += len(data)

    def _append(self, data: bytes) -> None:
        """Opens the file each time, so that it can be moved, emptied or deleted meanwhile."""
        if not self.path.parent.exists() and (point := absent_volume(self.path.parent)):
            raise OSError(errno.ENODEV, f"nothing is mounted on {point}")
        self.path.parent.mkdir(mode=0o700, parents=self._parents, exist_ok=True)
        with open(self.path, "a+b", opener=open_private) as file:
            size = os.fstat(file.fileno()).st_size
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + data if is_torn else data)
            if self._is_synced:
                file.flush()
                sync(file.fileno())

    def _fail(self, why: str) -> None:
        failure = (
            f"The trace {self.path} lacks some records ({why}): "
            "free some space or set DELTAFIN_TRACE_PATH."
        )
        if failure != self.failure:
            log.warning("%s", failure)
        self.failure = failure
