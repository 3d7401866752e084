"""A description of this machine for a bug report, with nothing private in it."""

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.machine import read_memory, usable_cores

PACKAGES = ("deltafin", "mlx", "mlx-lm", "numpy", "pyzmq")


def describe_machine() -> dict[str, str]:
    memory = read_memory()
    versions = (f"{name} {_version(name)}" for name in PACKAGES)
    return {
        "system": platform.platform(),
        "processor": f"{_processor()}, {usable_cores()} cores used",
        "memory": f"{format_size(memory.total)}, {format_size(memory.available)} free",
        "software": ", ".join((*versions, f"Python {platform.python_version()}")),
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True, timeout=5).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
