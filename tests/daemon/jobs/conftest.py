"""A store in this process, and volumes for it."""

import subprocess

import pytest

from deltafin.tiers.drives import placement, speed
from deltafin.tiers.remote import retries
from support.store import REPO, Store


@pytest.fixture
def store(home, hub, tiny_k3, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.0,))
    # Equal speeds, since the folders of a test share one noisy disk.
    monkeypatch.setattr(speed, "measure", lambda folder: 1e9)
    store = Store(home, hub, tiny_k3)
    store.revision = hub.publish(REPO, tiny_k3)
    return store


@pytest.fixture
def volume(tmp_path):
    path = tmp_path / "Volumes" / "Données SSD"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def mount(volume):
    """Makes `volume` a real file system, or changes its options."""

    def mount(options):
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", volume]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("Mounting a file system needs root on Linux.")

    yield mount
    if volume.is_mount():
        subprocess.run(["umount", "--lazy", volume], check=True)


@pytest.fixture
def single_copies(monkeypatch):
    """Each expert lies on one drive, as where there is no room for replicas."""
    monkeypatch.setattr(placement, "_add_second_copies", lambda *_: None)
