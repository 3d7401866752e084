"""Installs an earlier commit from the repository's history, to run beside the checkout."""

import configparser
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASED = "b693e1351756a3d5e3881aa25c5baccaa473f96e"


class NoHistoryError(Exception):
    """This copy of the repository lacks the commit."""


@dataclass(frozen=True)
class Installation:
    """A Python environment with Deltafin in it. Run it with `environment()`."""

    prefix: Path
    code: Path
    """The folder from below which it imports `deltafin`."""
    source: Path
    """The commit's files, such as its docs."""

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    def command(self, program: str, *arguments) -> list[str]:
        return [str(word) for word in (self.python, self.prefix / "bin" / program, *arguments)]


CHECKOUT = Installation(Path(sys.prefix), ROOT, ROOT)


def environment() -> dict[str, str]:
    """This process's variables, without the one that could lead Python to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install(commit: str = RELEASED) -> Installation:
    """The commit with its native kernels, on this environment's dependencies. Needs no network.

    It is built once, under build/. Several processes may ask for it at the same time.
    """
    commit = _full_hash(commit)
    # An environment names its Python and its dependencies by their paths.
    host = hashlib.sha256(f"{sys.version} {sys.prefix} {ROOT}".encode()).hexdigest()[:8]
    folder = ROOT / "build/released" / f"{commit[:12]}-{sys.implementation.cache_tag}-{host}"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    installation = Installation(folder / "env", site, folder / "source")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _unpack(commit, installation.source)
            _install_wheel(_build_wheel(installation.source), installation)
            (folder / "complete").touch()
    return installation


def imported_from(python: Path | str, variables: dict[str, str]) -> list[Path]:
    """Where that Python finds the client and the daemon."""
    code = "import deltafin.client as c, deltafin.daemon as d; print(c.__file__); print(d.__file__)"
    found = _run(python, "-P", "-c", code, env=variables).decode().splitlines()
    return [Path(path).resolve() for path in found]


def _full_hash(commit: str) -> str:
    try:
        return _run("git", "rev-parse", "--verify", f"{commit}^{{commit}}", cwd=ROOT).decode()[:-1]
    except (FileNotFoundError, RuntimeError) as error:
        raise NoHistoryError(
            f"Commit {commit[:7]} is not in this checkout's history: use a full clone, "
            "or run `git fetch --unshallow`."
        ) from error


def _unpack(commit: str, source: Path) -> None:
    archive = source.with_suffix(".zip")
    source.mkdir(parents=True)
    _run("git", "archive", "--output", archive, commit, cwd=ROOT)
    shutil.unpack_archive(archive, source)
    archive.unlink()


def _build_wheel(source: Path) -> Path:
    _run(sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation", source, cwd="/")
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def _install_wheel(wheel: Path, installation: Installation) -> None:
    site = installation.code
    _run(sys.executable, "-m", "venv", "--without-pip", installation.prefix)
    # Python runs no .pth file of a folder that is added so, and one of those leads to the checkout.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    # The build succeeds without a compiler, and a comparison would then be with another back end.
    if not list(site.rglob("_native*.so")):
        raise RuntimeError(f"{wheel.name} has no native kernels: install a C compiler.")
    entry_points = configparser.ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    for program, target in entry_points["console_scripts"].items():
        module, function = target.split(":")
        script = f"import sys\nfrom {module} import {function}\nsys.exit({function}())\n"
        (installation.prefix / "bin" / program).write_text(script)


def _run(*command, **options) -> bytes:
    result = subprocess.run(command, capture_output=True, **options)
    if result.returncode:
        said = (result.stdout + result.stderr).decode(errors="replace")
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{said}")
    return result.stdout
