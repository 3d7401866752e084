"""Notices when config.toml changes, and when a volume is mounted."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from deltafin.daemon.settings import Settings, config_settings
from deltafin.tiers.errors import InputError
from deltafin.tiers.home import Home

log = logging.getLogger(__name__)

SETTLE_S = 0.3
"""An editor empties a file before it fills it, and a mount point is made before it is mounted."""
SWEEP_S = 10.0
"""For what no event tells of: a linked file, a home on the network, a system out of watches."""
POLL_S = 1.0
"""On macOS nothing is watched, since FSEvents would tell of every file on every drive."""

OnSettings = Callable[[Settings, Settings], None]
"""Told what config.toml said before, and what it says now."""


class _ChangeHandler(FileSystemEventHandler):
    def __init__(self, is_due: threading.Event) -> None:
        self._is_due = is_due

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type in ("created", "modified", "moved", "deleted"):
            self._is_due.set()


class ConfigWatcher:
    """The callbacks run on its own thread."""

    def __init__(
        self,
        home: Home,
        on_settings: OnSettings,
        on_volumes: Callable[[], None],
        volumes: Iterable[Path],
    ) -> None:
        self._home = home
        self._on_settings = on_settings
        self._on_volumes = on_volumes
        self._is_due, self._is_stopped = threading.Event(), threading.Event()
        self._folders = list(volumes)
        self._volumes = self._list_volumes()
        self._complaint: str | None = None
        self._settings = self._read() or Settings(home)
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._is_due.set()

    def _run(self) -> None:
        observer, is_polled = Observer(), sys.platform == "darwin"
        observer.start()
        for folder in () if is_polled else (*self._folders, self._home.root):
            try:
                if folder.is_dir():
                    observer.schedule(_ChangeHandler(self._is_due), str(folder))
            except OSError as error:
                log.info("%s cannot be watched (%s), so it is polled.", folder, error)
        while not self._is_stopped.wait(SETTLE_S):
            self._is_due.clear()
            self._look()
            self._is_due.wait(POLL_S if is_polled else SWEEP_S)
        observer.stop()

    def _list_volumes(self) -> set[Path]:
        """By their names alone, since looking into a volume can hang."""
        found: set[Path] = set()
        for folder in self._folders:
            with contextlib.suppress(OSError):
                found.update(folder.iterdir())
        return found

    def _look(self) -> None:
        if (volumes := self._list_volumes()) != self._volumes:
            self._volumes = volumes
            self._on_volumes()
        if (settings := self._read()) and settings != self._settings:
            if self._is_stopped.wait(SETTLE_S) or settings != self._read():
                self._is_due.set()  # It was caught while being written.
                return
            before, self._settings = self._settings, settings
            for warning in settings.warnings:
                log.warning("%s", warning)
            self._on_settings(before, settings)

    def _read(self) -> Settings | None:
        try:
            settings = config_settings(self._home)
        except InputError as error:
            if str(error) != self._complaint:
                log.warning("%s The daemon goes on as it was.", error)
            self._complaint = str(error)
            return None
        self._complaint = None
        return settings
