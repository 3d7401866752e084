"""A draft model's download: what it resumes, survives, and says when it fails."""

import errno
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from deltafin.client.drafts import download
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import StoreError
from deltafin.tiers.names.origin import Origin
from deltafin.tiers.system.locks import try_lock
from support.running import Notes, flip_bit

REPO = "someone/small"
SHARD = "model.safetensors"


@pytest.fixture(autouse=True)
def users_defaults(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", constants.DEFAULT_DOWNLOAD_TIMEOUT)


@pytest.fixture
def target(home):
    return home.models / "drafts.noindex/someone--small"


@pytest.fixture
def half_done(hub, dense, target):
    """As every release has left a download that was interrupted."""
    staging = target.with_name(f"{target.name}@{hub.publish(REPO, dense)}.partial")
    staging.mkdir(parents=True)
    (staging / SHARD).write_bytes((dense / SHARD).read_bytes()[:30_000])
    return staging / SHARD


def fetched(notes=None):
    settings = load_settings()
    return download.fetch(download.find(Origin(REPO), settings), settings, notes or Notes())


def test_a_copy_in_the_home_opens_without_the_network(hub, dense, target):
    shutil.copytree(dense, target)
    assert (fetched(), hub.requests) == (target, [])


@pytest.mark.parametrize("name", ["config.json", SHARD])
@pytest.mark.parametrize(
    "harm", [Path.unlink, partial(flip_bit, offset=9)], ids=["lost", "flipped"]
)
def test_a_damaged_file_of_the_copy_is_downloaded_again(name, harm, hub, dense, target):
    hub.publish(REPO, dense)
    target.parent.mkdir(parents=True)
    harm(fetched() / name)
    hub.requests.clear()
    assert fetched(notes := Notes()) == target
    assert ((target / name).read_bytes(), len(notes.warned)) == ((dense / name).read_bytes(), 1)
    weights = [each for each in hub.requests if each.path.endswith(SHARD) and each.bytes_sent]
    assert bool(weights) == (name == SHARD)


@pytest.mark.parametrize("fault", ["short", "500", "ignore-range"])
def test_a_download_outlasts_a_fault_of_the_hub(hub, dense, target, half_done, fault):
    hub.fail_next(fault)
    assert fetched() == target
    assert (target / SHARD).read_bytes() == (dense / SHARD).read_bytes()
    assert next(request.range for request in hub.requests if request.range) == "bytes=30000-"


def test_a_hub_that_keeps_failing_costs_one_sentence_and_no_bytes(hub, half_done):
    hub.fail_next("500", 20)
    with pytest.raises(StoreError) as failure:
        fetched()
    assert str(failure.value) == (
        f"{REPO} cannot be downloaded from {hub.url} (it answered 500): "
        "check the network connection and try again."
    )
    assert half_done.stat().st_size == 30_000


@pytest.mark.slow
def test_a_network_that_is_lost_half_way_is_named(hub, half_done):
    class Cutting(Notes):
        def inform(self, text):
            hub.stop()

    with pytest.raises(StoreError, match=r"^[^\n]*refused\): check the network[^\n]*$"):
        fetched(Cutting())


def test_a_full_drive_is_not_blamed_on_the_network(half_done, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", failing)
    with pytest.raises(StoreError, match=r"No space left on device\): free some space"):
        fetched()


def test_a_file_that_is_too_long_is_fetched_anew(dense, half_done):
    half_done.write_bytes((dense / SHARD).read_bytes() + b"more")
    with pytest.raises(StoreError, match="arrived damaged"):
        fetched()
    assert (fetched() / SHARD).read_bytes() == (dense / SHARD).read_bytes()


def test_it_waits_for_another_process_and_takes_its_copy(hub, dense, target, half_done):
    lock = try_lock(target.with_name(f"{target.name}.lock"))

    def finish():
        shutil.copytree(dense, target)
        lock.close()

    class Waiting(Notes):
        def inform(self, text):
            assert "waiting for another process" in text
            threading.Thread(target=finish).start()

    assert fetched(Waiting()) == target
    assert not any(request.range for request in hub.requests)
