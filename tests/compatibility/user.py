"""Runs Deltafin's commands on a machine made of one folder, and records what they give."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from support.hub import LocalHub
from support.pools import free_ports
from support.released import Installation, environment
from support.running import started, wait_until
from support.service_manager import StandIn

PROGRAMS = Path(__file__).with_name("programs")
PATIENCE_S = 300
"""Guards against a hang; it times nothing."""


class User:
    """Has two homes, `studio` and `laptop`, a hub, and a service manager of its own."""

    def __init__(self, folder: Path, hub: LocalHub, installation: Installation):
        self.folder, self.hub = folder, hub
        self.address = f"tcp://127.0.0.1:{free_ports(1)}"
        self.results: dict[str, object] = {}
        self.used: list[list[str]] = []
        """The words of each command, the names of variables and settings, routes and fields."""
        self.notes: dict[str, object] = {}
        """What the release said as it made the home."""
        self.manager_name = "launchctl" if sys.platform == "darwin" else "systemctl"
        self.manager = StandIn(self.manager_name, folder / "bin")
        self.upgrade(installation)

    def upgrade(self, installation: Installation) -> None:
        """The environment keeps its path, as after `pip install -U`. A service file names it."""
        link = self.folder / "venv"
        link.unlink(missing_ok=True)
        link.symlink_to(installation.prefix)
        self.installation = Installation(link, installation.code, installation.source)

    def close(self) -> None:
        try:
            self.stop_daemons()
        finally:
            self.manager.close()
            wait_until(self.manager.is_idle)

    def stop_daemons(self) -> None:
        for home in ("studio", "laptop"):
            self.run("deltafind stop", home=home)

    def variables(self, home: str = "studio", **more: str) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in environment().items()
            if not name.startswith(("HF_", "XDG_")) and not name.lower().endswith("_proxy")
        }
        own = {
            "HOME": str(self.folder),
            "PATH": str(self.manager.folder),  # The real service manager is out of reach.
            "DELTAFIN_HOME": str(self.folder / home),
            "HF_ENDPOINT": self.hub.url,
            "HF_TOKEN": "",
        }
        self.used += [["variable", name] for name in own | more]
        return inherited | own | more

    def configure(self, home: str, **settings: object) -> None:
        """A service sees no HF_ENDPOINT, so the file always names the local hub."""
        settings["endpoint"] = self.hub.url
        self.used += [["setting", name] for name in settings]
        (self.folder / home).mkdir(mode=0o700, exist_ok=True)
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        (self.folder / home / "config.toml").write_text("".join(lines))

    def run(self, line: str, *, codes=(0,), typed="", **where) -> subprocess.CompletedProcess:
        return self._execute(self._command(line), codes, typed, **where)

    def json(self, line: str, **options):
        return json.loads(self.run(f"{line} --json", **options).stdout)

    def run_program(self, name: str, *arguments: str):
        """What a script in programs/ prints as JSON."""
        command = [self.installation.python, "-P", PROGRAMS / name, *arguments]
        return json.loads(self._execute(command).stdout)

    def _execute(self, command, codes=(0,), typed="", **where) -> subprocess.CompletedProcess:
        options = {"cwd": self.folder, "env": self.variables(**where), "timeout": PATIENCE_S}
        result = subprocess.run(command, input=typed, capture_output=True, text=True, **options)
        report = f"{shlex.join(map(str, command))} gave {result.returncode}:\n{result.stderr}"
        assert result.returncode in codes and "Traceback" not in result.stderr, report
        return result

    @contextlib.contextmanager
    def running(self, line: str, **where):
        """Yields a function that waits for a condition. At the end the command gets Ctrl-C."""
        with (
            (self.folder / "stdout").open("w") as stdout,
            (self.folder / "stderr").open("w") as stderr,
            started(
                self._command(line),
                cwd=self.folder,
                env=self.variables(**where),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            ) as child,
        ):

            def wait_for(condition):
                wait_until(lambda: child.poll() is not None or condition(), PATIENCE_S)
                assert child.poll() is None, f"{line} ended:\n{self.read('stderr')}"

            yield wait_for
            child.send_signal(signal.SIGINT)
            child.wait(PATIENCE_S)

    def read(self, name: str) -> str:
        return (self.folder / name).read_text()

    def read_lines(self, name: str) -> list:
        return [json.loads(line) for line in self.read(name).splitlines()]

    def write_lines(self, name: str, lines: list) -> None:
        (self.folder / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def record(self, name: str, value: object) -> None:
        """For the comparison with the other user, whose folder and port differ."""
        assert name not in self.results
        text = json.dumps(value).replace(os.fspath(self.folder), "FOLDER")
        self.results[name] = json.loads(text.replace(self.address, "ADDRESS"))

    def _command(self, line: str) -> list[str]:
        words = shlex.split(line)
        self.used.append(words)
        return self.installation.command(*words)
