"""Fixtures for all tests: a clean environment, homes, tiny checkpoints and the reference data."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from deltafin.client.control.launch import stop_daemon
from deltafin.tiers.home import Home
from support.checkpoints import make_granite, make_k3
from support.hub import LocalHub
from support.real_granite import IS_REQUIRED, find_granite

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

os.environ["MLX_ENABLE_TF32"] = "0"
# Or each of the hundreds of daemons and commands that the tests start compiles the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell ignores Ctrl-C for a job in the background, and the commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # No earlier, or xdist's workers would start without DELTAFIN_TEST_REQUIRE.
    for name in [name for name in os.environ if name.startswith(("DELTAFIN_", "K3_"))]:
        del os.environ[name]
    gc.disable()
    try:
        return (yield)
    finally:
        # Or each unloading of a model walks all that the tests import, for half a second.
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if sys.platform != "linux":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("linux")])
        items[:] = [item for item in items if not item.get_closest_marker("linux")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if IS_REQUIRED and report.skipped:
        report.outcome, report.longrepr = "failed", f"Every test must run: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "k3").is_dir():
        pytest.skip("The reference data is not beside the checkout.")
    return folder


@pytest.fixture(scope="session")
def granite_files():
    return find_granite(download=IS_REQUIRED) or pytest.skip("The hub's cache lacks Granite.")


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return make_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def tiny_k3(tmp_path_factory):
    return make_k3(tmp_path_factory.mktemp("k3"))


@pytest.fixture(scope="session")
def empty_hub():
    with LocalHub() as hub:
        yield hub


@pytest.fixture
def home(tmp_path, monkeypatch, empty_hub):
    """A new home for this process and its children. Nothing in it can reach the real hub."""
    home = Home(tmp_path / "home")
    monkeypatch.setenv("DELTAFIN_HOME", str(home.root))
    monkeypatch.setenv("HF_ENDPOINT", empty_hub.url)
    monkeypatch.setenv("HF_TOKEN", "")
    yield home
    stop_daemon(home)


@pytest.fixture
def hub(home, monkeypatch):
    with LocalHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub
