"""The paths inside a home folder."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from deltafin.tiers.system.files import private_folder, sweep

FREE_SPACE = (
    "free some space, as `deltafin forget` does, or `deltafin remove` after `deltafind stop`."
)
OTHER_HOME = (
    "a home needs a file system with sockets and modes, so not exFAT or FAT. Set DELTAFIN_HOME to "
    "a folder on your own disk, and keep the weights on this one with `deltafin drives add`."
)


@dataclass(unsafe_hash=True)
class Home:
    root: Path

    def __post_init__(self) -> None:
        self.config = self.root / "config.toml"
        self.models = self.root / "models"
        self.drive = self.root / "store.noindex"  # The suffix keeps Spotlight out.
        self.drives = self.root / "drives.json"
        """Lists the drives that were added."""
        self.traces = self.root / "traces"
        self.states = self.root / "states.noindex"
        """Holds saved conversations. Clients write it, not the daemon."""
        self.conversations = self.states / "conversations.sqlite"
        self.idle_warming = self.root / "warm.json"
        self.keys = self.root / "keys"
        """Holds this host's secret key, and other hosts' public ones."""
        self.logs = self.root / "logs"
        self.log = self.logs / "deltafind.log"
        self.server_log = self.logs / "server.log"
        self.run = self.root / "run"
        self.clients = self.run / "clients"
        """Holds the file that each client locks for as long as it lives."""
        self.wired = self.run / "wired"
        """Holds a mark for each client that has the cache wired."""
        self.answers = self.run / "answers"
        """Holds a locked file for each conversation whose answer is being made."""
        self.lock = self.run / "daemon.lock"
        self.address = self.run / "daemon.json"
        self.servers = self.run / "servers"
        """Holds a lock and a record for each server."""
        self.server_lock = self.run / "server.lock"
        """Held by the one server that runs in the background."""
        self.spare = self.run / "spare"
        """Takes the little room that the daemon needs to start on a full disk."""

    def prepare(self) -> None:
        ours = {self.config, self.models, self.drive, self.logs, self.run}
        ours |= {self.drives, self.traces, self.states, self.idle_warming, self.keys}
        is_shared = False
        with contextlib.suppress(OSError):
            is_shared = any(
                path not in ours and not path.name.startswith(".") for path in self.root.iterdir()
            )
        # A folder with other uses keeps its mode. All that we put in it is private by itself.
        if not is_shared:
            private_folder(self.root, parents=True)
            # An empty folder that was named as the home is not taken for a mount point.
            with contextlib.suppress(OSError):
                self.run.mkdir(mode=0o700)
        for folder in (self.run, self.clients, self.logs):
            private_folder(folder)

    def sweep(self) -> None:
        """Deletes what killed processes left half written. The folder may have other uses."""
        for path in (self.config, self.drives, self.idle_warming):
            sweep(self.root, path.name)
        for folder in (self.run, self.keys, self.states, self.wired):
            sweep(folder)
