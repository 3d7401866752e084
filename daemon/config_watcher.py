"""Notices when config.toml changes, and when a volume is mounted."""

import logging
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

OnSettings = Callable[[Settings, Settings], None]
"""Told what config.toml said before, and what it says now."""


class _Bell(FileSystemEventHandler):
    def __init__(self, *events: threading.Event) -> None:
        self._events = events

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type in ("created", "modified", "moved", "deleted"):
            for bell in self._events:
                bell.set()


class Watcher:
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
        self._is_due, self._is_mounted, self._is_stopped = (threading.Event() for _ in range(3))
        self._bells = {folder: _Bell(self._is_mounted, self._is_due) for folder in volumes}
        self._bells[home.root] = _Bell(self._is_due)
        self._complaint: str | None = None
        self._settings = self._read() or Settings(home)
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._is_due.set()

    def _run(self) -> None:
        observer = Observer()
        observer.start()
        for folder, bell in self._bells.items():
            try:
                if folder.is_dir():
                    observer.schedule(bell, str(folder))
            except OSError as error:
                log.info("%s cannot be watched (%s), so it is polled.", folder, error)
        while not self._is_stopped.wait(SETTLE_S):
            self._is_due.clear()
            self._look()
            self._is_due.wait(SWEEP_S)
        observer.stop()

    def _look(self) -> None:
        if self._is_mounted.is_set():
            self._is_mounted.clear()
            self._on_volumes()
        if (settings := self._read()) and settings != self._settings:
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
