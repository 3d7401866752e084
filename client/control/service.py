"""A home's daemon or server as a service: where its file lies, and what its manager is told."""

import abc
import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import ClassVar

import platformdirs
import platformdirs.unix
import xxhash

from deltafin.client.control import service_files
from deltafin.client.control.service_files import DAEMON, Definition, Role
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home

ANSWER_S = 30.0  # launchd may hold a start back for ten seconds after the one before.
SETTLE_S = 10.0
"""After a `bootout`, launchd refuses to load the job again for some seconds."""


class Refusal(DaemonError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}: {remedy}.")
        self.cause = cause


class Service(abc.ABC):
    """Every method that talks to the manager raises `Refusal` if that refuses."""

    manager: ClassVar[str]
    program: ClassVar[str]
    remedy: ClassVar[str]
    text: "staticmethod[[Definition], str]"
    command_in: "staticmethod[[str], list[str]]"

    def __init__(self, home: Home, role: Role = DAEMON) -> None:
        self.home, self.role = home, role
        self.name = f"{role.prefix}-{xxhash.xxh32_hexdigest(os.fsencode(home.root))}"

    @property
    def log(self) -> Path:
        """On the boot disk: the home's drive may be absent, or closed to the manager."""
        return platformdirs.user_log_path("deltafin") / f"{self.name}.log"

    def log_size(self) -> int:
        with contextlib.suppress(OSError):
            return self.log.stat().st_size
        return 0

    def last_error(self, after: int = 0) -> str | None:
        """The sentence that ends the log, if that is an error and lies after this many bytes."""
        with contextlib.suppress(OSError):
            text = self.log.read_bytes()[after:].decode(errors="replace")
            last = text.rstrip().rpartition("\n")[2]
            if error := re.fullmatch(r"(?:\S+ \S+ ERROR|error:) (.+)", last):
                return error[1]
        return None

    @property
    @abc.abstractmethod
    def file(self) -> Path: ...

    def command(self) -> list[str]:
        """What the installed file runs. Empty if the file is damaged."""
        return self.command_in(self.file.read_text("utf-8", "replace"))

    @abc.abstractmethod
    def check_manager(self) -> None:
        """Raises unless the manager answers."""

    @abc.abstractmethod
    def register(self) -> None:
        """Has the manager use the file as it is now, and start it at each login."""

    @abc.abstractmethod
    def start(self) -> int | None:
        """The pid of the service's process: 0 if it has ended already, None if it is not told."""

    @abc.abstractmethod
    def halt(self) -> None:
        """Ends the process, and any restarts, until the next `start` or login. Does not wait."""

    @abc.abstractmethod
    def remove(self) -> None:
        """The file goes even if the manager refuses."""

    def _ask(self, *arguments: str) -> str:
        if not (program := shutil.which(self.program)):
            raise Refusal(f"{self.program} was not found", "add its folder to PATH")
        try:
            result = subprocess.run(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=ANSWER_S,
            )
            if result.returncode == 0:
                return result.stdout
            why = result.stderr.strip().partition("\n")[0] or f"exit code {result.returncode}"
        except subprocess.TimeoutExpired:
            why = "no answer"
        except OSError as error:
            why = error.strerror or str(error)
        verb = next(word for word in arguments if not word.startswith("-"))
        raise Refusal(f"`{self.program} {verb}` failed ({why.rstrip('.')})", self.remedy)

    def _succeeds(self, *arguments: str) -> bool:
        with contextlib.suppress(Refusal):
            self._ask(*arguments)
            return True
        return False


class Launchd(Service):
    manager, program = "launchd", "launchctl"
    remedy = "allow it under System Settings, General, Login Items, and run `deltafind install`"
    text = staticmethod(service_files.agent_text)
    command_in = staticmethod(service_files.agent_command)

    @property
    def file(self) -> Path:
        return Path("~/Library/LaunchAgents", f"{self.name}.plist").expanduser()

    def check_manager(self) -> None:
        self._domain()

    def register(self) -> None:
        # launchd reads a file only as it loads it.
        self.halt()
        deadline = time.monotonic() + self.role.stop_s + SETTLE_S
        while self._loaded() and time.monotonic() < deadline:
            time.sleep(0.1)
        self._ask("enable", f"{self._domain()}/{self.name}")

    def start(self) -> int | None:
        with contextlib.suppress(OSError):  # Without its log's folder, launchd starts nothing.
            self.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        domain, deadline = self._domain(), time.monotonic() + SETTLE_S
        while True:
            try:
                if not (targets := self._loaded()):
                    self._ask("bootstrap", domain, str(self.file))
                    targets = [f"{domain}/{self.name}"]
                pid = re.search(r"(\d+)\s*$", self._ask("kickstart", "-p", targets[0]))
                return int(pid[1]) if pid else None
            except Refusal:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    def halt(self) -> None:
        for target in self._loaded():
            self._succeeds("bootout", target)  # It can report an error while the job is ending.

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)
        self.check_manager()
        self.halt()

    def _domains(self) -> tuple[str, str]:
        return f"gui/{os.getuid()}", f"user/{os.getuid()}"

    def _domain(self) -> str:
        """The first exists only while the user is logged in at the screen."""
        graphical, background = self._domains()
        if self._succeeds("print", graphical):
            return graphical
        self._ask("print", background)
        return background

    def _loaded(self) -> list[str]:
        targets = (f"{domain}/{self.name}" for domain in self._domains())
        return [target for target in targets if self._succeeds("print", target)]


class Systemd(Service):
    manager, program = "systemd", "systemctl"
    remedy = "in a login session of systemd (not su, sudo or a container), run `deltafind install`"
    text = staticmethod(service_files.unit_text)
    command_in = staticmethod(service_files.unit_command)

    @property
    def file(self) -> Path:
        return platformdirs.unix.Unix("systemd").user_config_path / "user" / f"{self.name}.service"

    def check_manager(self) -> None:
        self._ask("--user", "show", "--property=Version")

    def register(self) -> None:
        # By its path, which also works if the manager has another XDG_CONFIG_HOME.
        self._ask("--user", "enable", str(self.file))
        self._ask("--user", "daemon-reload")

    def start(self) -> int | None:
        unit = self.file.name
        # Five starts in ten seconds bar the next, even if each was asked for.
        self._succeeds("--user", "reset-failed", unit)
        self._ask("--user", "start", unit)
        pid = self._ask("--user", "show", "--property=MainPID", "--value", unit).strip()
        return int(pid) if pid.isdecimal() else None

    def halt(self) -> None:
        self._ask("--user", "stop", "--no-block", self.file.name)

    def remove(self) -> None:
        try:
            self._ask("--user", "stop", self.file.name)
            self._ask("--user", "disable", self.file.name)
        finally:
            (self.file.parent / "default.target.wants" / self.file.name).unlink(missing_ok=True)
            self.file.unlink(missing_ok=True)
        self._ask("--user", "daemon-reload")
        self._succeeds("--user", "reset-failed", self.file.name)


KINDS: dict[str, type[Service]] = {"launchd": Launchd, "systemd": Systemd}


def installed_service(home: Home, role: Role = DAEMON) -> Service | None:
    services = (kind(home, role) for kind in KINDS.values())
    # A folder that cannot be searched holds no service of this user.
    return next((service for service in services if os.path.isfile(service.file)), None)  # noqa: PTH113


def possible_service(home: Home, role: Role = DAEMON) -> Service | None:
    """The kind whose manager this system has."""
    return next((kind(home, role) for kind in KINDS.values() if shutil.which(kind.program)), None)
