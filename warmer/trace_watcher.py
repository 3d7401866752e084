"""Counts the trace files that appear or grow in a home's `traces` folder, each line once."""

import contextlib
import logging
import math
import os
import stat
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from deltafin.tiers.errors import DeltafinError, InputError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.system.files import NewerFormatError
from deltafin.warmer.heat import Heat
from deltafin.warmer.traces.bookmarks import extended
from deltafin.warmer.traces.lines import blocks, open_trace
from deltafin.warmer.traces.records import ModelTrace
from deltafin.warmer.traces.router_shape import RouterShape

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz")
PAUSE_S = 1.0
"""Between two looks, since a file that is being written changes all the time."""
SWEEP_S = 30.0
"""For what no event tells of: a new model, a linked file, a folder on the network."""


class HasHeat(Protocol):
    @property
    def heat(self) -> Heat: ...


class TraceFile(NamedTuple):
    path: Path
    stamp: tuple[int, int, int]


@dataclass
class _Reader:
    """One model's place among the files."""

    manifest: Manifest
    seen: set[TraceFile] = field(default_factory=set)
    model: HasHeat | None = None
    """Held until it is saved, so that a growing file does not have it loaded at every look."""
    has_counted: bool = False
    saved_at: float = -math.inf

    def save(self, is_last: bool) -> None:
        if self.model and (is_last or time.monotonic() - self.saved_at >= SWEEP_S):
            model, self.model, self.saved_at = self.model, None, time.monotonic()
            # Counts that were made live are left to whoever made them.
            if model.heat.is_changed:
                model.heat.save(is_last or self.has_counted)
            self.has_counted = False


class TraceWatcher(FileSystemEventHandler):
    def __init__(self, home: Home, open_model: Callable[[str], HasHeat]) -> None:
        """`open_model` gives the one object that all users of an installed model share."""
        self._folder = home.traces
        self._models = Registry(home.models)
        self._open_model = open_model
        self._readers: dict[str, _Reader] = {}
        self._warned: deque[str] = deque(maxlen=256)
        self._is_due = threading.Event()
        self._is_stopped = threading.Event()
        self._observer: BaseObserver | None = None
        self._watched: int | None = None
        self._thread = threading.Thread(target=self._run, name="intake", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._is_due.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type in ("created", "modified", "moved", "deleted"):
            self._is_due.set()

    def sweep(self) -> None:
        """Takes in whatever is new, for each installed model that it fits."""
        files = trace_files(self._folder)
        manifests = self._models.manifests() if files else []
        names = {manifest.name for manifest in manifests}
        self._readers = {m.id: self._readers.get(m.id) or _Reader(m) for m in manifests}
        refusals: dict[Path, list[str]] = defaultdict(list)
        for reader in self._readers.values():
            name = reader.manifest.name
            try:
                for file in (file for file in files if file not in reader.seen):
                    model = reader.model = reader.model or self._open_model(name)
                    routing = RouterShape.of(name, self._models.folder(reader.manifest))
                    try:
                        trace = ModelTrace(file.path, routing, model.heat.origin, names - {name})
                        reader.has_counted |= self._take_in(trace, model.heat) > 0
                    except (InputError, NewerFormatError) as error:
                        refusals[file.path].append(str(error))
                reader.seen = set(files)
                reader.save(is_last=False)
            except (DeltafinError, OSError) as error:
                self._warn(f"Traces are not counted for {name}: {error}")
        for reasons in refusals.values():
            if len(reasons) == len(manifests):
                self._warn(" ".join(dict.fromkeys(reasons)))

    def _take_in(self, trace: ModelTrace, heat: Heat) -> int:
        # Parsing holds the GIL, which the thread that serves clients needs more.
        path, counted = trace.records.path, take_in(trace, heat, rest=self._is_stopped.wait)
        if counted:
            log.info("Counted %d rows of %s", counted, path)
        if trace.records.damaged:
            self._warn(f"{path} has lines that are no trace records, which are skipped.")
        trace.check_found()
        return counted

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.append(warning)
            log.warning("%s", warning)

    def _run(self) -> None:
        while not self._is_stopped.is_set():
            self._is_due.clear()
            try:
                self._watch()
                self.sweep()
            except DeltafinError as error:
                self._warn(str(error))
            except Exception:
                log.exception("Taking in %s failed", self._folder)
            if not self._is_stopped.wait(PAUSE_S) and self._watched:
                self._is_due.wait(SWEEP_S)
        for reader in self._readers.values():
            with contextlib.suppress(OSError):
                reader.save(is_last=True)
        self._unwatch()

    def _watch(self) -> None:
        """Waits for a deleted folder to return: making it anew would defeat `rm -r` of the home."""
        inode = self._folder.stat().st_ino if self._folder.is_dir() else None
        emitters = self._observer.emitters if self._observer else ()
        if inode == self._watched and any(e.is_alive() for e in emitters):
            return
        self._unwatch()
        self._watched = inode
        if inode is None:
            return
        try:
            observer = Observer()
            observer.schedule(self, str(self._folder.resolve()), recursive=True)
            observer.start()
        except OSError as error:
            self._warn(f"Cannot watch {self._folder} ({error}): it is read every {SWEEP_S:.0f} s.")
        else:
            self._observer = observer

    def _unwatch(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer.join()
            self._observer = None


def take_in(trace: ModelTrace, heat: Heat, rest: Callable[[float], bool] = lambda _: False) -> int:
    """Counts the rows that are new. `rest` is given each block's seconds, and says when to stop."""
    counted = 0
    with open_trace(trace.records.path) as stream:
        trail = heat.resume(stream)
        for block in blocks(stream, trail[-1].end if trail else 0):
            began = time.monotonic()
            block, records = trace.records.parse(block)
            rows, longer = trace.rows(records), extended(trail, block)
            heat.take_in(rows, trail, longer)
            trail, counted = longer, counted + len(rows.ids)
            if rest(time.monotonic() - began):
                break
    return counted


def trace_files(root: Path) -> list[TraceFile]:
    """The oldest first, since later uses count more."""
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            with contextlib.suppress(OSError):
                status = path.stat()
                # Any of its suffixes, so that a rotated `trace.jsonl.1` is finished.
                if stat.S_ISREG(status.st_mode) and set(path.suffixes) & set(SUFFIXES):
                    stamp = status.st_mtime_ns, status.st_size, status.st_ino
                    files.append(TraceFile(path, stamp))
    return sorted(files, key=lambda file: file.stamp)
