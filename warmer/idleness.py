"""Whether the daemon may warm by itself: the user's setting, and the state of the machine."""

import re
import subprocess
import sys
from dataclasses import dataclass

import msgspec
import psutil

from deltafin.tiers.home import Home
from deltafin.tiers.system.records import read_record, write_record

VERSION = 1
QUIET_S = 300.0
MOST_LOAD = 0.25


class IdleSetting(msgspec.Struct, frozen=True):
    version: int
    is_on: bool
    endpoint: str = ""
    """Kept, since a service has no shell environment. The token is not."""
    mirror_path: str | None = None


def read_idle_setting(home: Home) -> IdleSetting:
    try:
        return read_record(home.idle_warming, IdleSetting, VERSION)
    except (FileNotFoundError, NotADirectoryError):
        return IdleSetting(VERSION, is_on=False)


def write_idle_setting(home: Home, setting: IdleSetting) -> None:
    home.prepare()
    write_record(home.idle_warming, setting)


@dataclass(frozen=True)
class MachineActivity:
    is_on_mains: bool
    load: float
    """The share of all cores that other programs took since the last reading."""
    untouched_s: float | None
    """Since the last key or pointer movement, where the system tells."""

    @property
    def is_idle(self) -> bool:
        is_untouched = self.untouched_s is None or self.untouched_s >= QUIET_S
        return self.is_on_mains and self.load <= MOST_LOAD and is_untouched


class Sensors:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._is_first = True

    def read(self) -> MachineActivity:
        """Always on the same thread, since psutil keeps a load's start for each."""
        own = self._process.cpu_percent() / (psutil.cpu_count() or 1)
        load = (psutil.cpu_percent() - own) / 100
        is_first, self._is_first = self._is_first, False
        untouched_s = _untouched_s() if sys.platform == "darwin" else None
        return MachineActivity(_is_on_mains(), 1.0 if is_first else load, untouched_s)


def _is_on_mains() -> bool:
    """A machine without a battery is. One whose battery does not say is not."""
    try:
        battery = psutil.sensors_battery()
    except FileNotFoundError:  # A Linux without /sys/class/power_supply.
        return True
    return battery is None or bool(battery.power_plugged)


def _untouched_s() -> float | None:
    command = ["/usr/sbin/ioreg", "-r", "-d", "1", "-c", "IOHIDSystem"]
    try:
        output = subprocess.run(command, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return parse_untouched(output)


def parse_untouched(ioreg: bytes) -> float | None:
    found = re.search(rb'"HIDIdleTime" = (\d+)', ioreg)
    return int(found[1]) / 1e9 if found else None
