"""The store and the daemon in a Python that resembles macOS's. It shows nothing about a kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.running import run, run_json
from support.store import REPO, unit_files

ROOT = Path(__file__).parents[2]
STAND_IN = ROOT / "tests/support/darwin"

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def pytest_on_darwin(folder, *arguments, before=()):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*before, STAND_IN]))}
    line = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *arguments,
    ]
    line += ["--basetemp", folder / "inner"]
    return subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("tests", ["tiers", "daemon/cache", "daemon/jobs", "daemon"])
def test_the_tests_pass(tmp_path_factory, tests):
    done = [f"--ignore=tests/daemon/{name}" for name in ("cache", "jobs") if tests == "daemon"]
    result = pytest_on_darwin(tmp_path_factory.mktemp("mac"), f"tests/{tests}", *done)
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "words"),
    [
        ("tiers/system/files.py", 'sys.platform == "linux"', "True", "posix_fadvise"),
        ("tiers/system/direct_io.py", 'getattr(os, "O_DIRECT", 0)', "os.O_DIRECT", "O_DIRECT"),
        ("daemon/cache/segments.py", '"/deltafin-', '"/deltafin-shared-memory-', "name too long"),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, file, right, wrong, words):
    for package in ("cli", "client", "daemon", "tiers", "warmer"):
        shutil.copytree(ROOT / package, tmp_path / "deltafin" / package)
    path = tmp_path / "deltafin" / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    result = pytest_on_darwin(tmp_path, "-x", "tests/daemon/cache", before=[tmp_path])
    assert result.returncode and words in result.stdout + result.stderr


@pytest.fixture
def calls(home, tmp_path, monkeypatch):
    """Gives the rows for one of macOS's own calls, since it was last asked."""
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN))
    monkeypatch.setenv("DARWIN_CALLS", str(path := tmp_path / "calls"))

    def calls(name):
        rows = [line.split("\t") for line in path.read_text().splitlines()]
        path.write_text("")
        return [row[1:] for row in rows if row[0] == name]

    return calls


def test_a_drive_is_flushed_when_a_job_ends_or_a_copy_goes_but_not_for_each_unit(
    home, hub, calls, tiny_granite, tmp_path
):
    def flushed():
        return [path for (path,) in calls("F_FULLFSYNC")]

    hub.publish(REPO, tiny_granite)
    plain = os.environ | {"DELTAFIN_PACK": "off"}
    run_json("deltafin", "setup", REPO, "--stream", env=plain)
    spine, paths = len(unit_files(home.drive)), flushed()
    assert str(home.drive) in paths
    run_json("deltafin", "complete", "Hello", "--max-new", "4", env=plain)
    assert len(unit_files(home.drive)) > spine + 8
    assert not [path for path in paths + flushed() if ".unit" in path or "states" in path]

    sizes = {key: path.stat().st_size for key, path in unit_files(home.drive).items()}
    run_json("deltafin", "setup", REPO, "--pack")
    packed = {k for k, path in unit_files(home.drive).items() if path.stat().st_size < sizes[k]}
    assert packed and packed <= {Path(path).name.partition(".")[0] for path in flushed()}

    (other := tmp_path / "other").mkdir()
    assert run("deltafin", "drives", "add", other).returncode == 0
    flushed()
    gone = set(unit_files(home.drive))
    assert run("deltafin", "drives", "remove", home.root).returncode == 0
    assert gone and gone <= set(unit_files(other)) - set(unit_files(home.drive))
    assert len([path for path in flushed() if path.startswith(str(other))]) > len(gone)


def test_readers_ask_for_priority(home, hub, calls, tiny_granite):
    hub.publish(REPO, tiny_granite)
    run_json("deltafin", "complete", "Hello", "--model", REPO, "--max-new", "2")
    assert ["remote", "25", "0"] in calls("pthread_set_qos_class_self_np")
