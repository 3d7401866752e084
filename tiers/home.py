"""The paths inside a home folder."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from deltafin.tiers.system.files import private_folder


@dataclass(frozen=True)
class Home:
    root: Path

    @property
    def config(self) -> Path:
        return self.root / "config.toml"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def drive(self) -> Path:
        # The suffix keeps Spotlight out.
        return self.root / "store.noindex"

    @property
    def drives(self) -> Path:
        """Lists the drives that were added."""
        return self.root / "drives.json"

    @property
    def traces(self) -> Path:
        return self.root / "traces"

    @property
    def states(self) -> Path:
        """Holds saved conversations. Clients write it, not the daemon."""
        return self.root / "states.noindex"

    @property
    def idle_warming(self) -> Path:
        return self.root / "warm.json"

    @property
    def keys(self) -> Path:
        """Holds this host's secret key, and other hosts' public ones."""
        return self.root / "keys"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def log(self) -> Path:
        return self.logs / "deltafind.log"

    @property
    def run(self) -> Path:
        return self.root / "run"

    @property
    def clients(self) -> Path:
        """Holds the file that each client locks for as long as it lives."""
        return self.run / "clients"

    @property
    def lock(self) -> Path:
        return self.run / "daemon.lock"

    @property
    def address(self) -> Path:
        return self.run / "daemon.json"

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
