"""Units from the remote, the drive and folders, and what happens when each misbehaves."""

import errno
import mmap
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3

from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import slot_size
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.unit_files import UnitFiles
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.installed.registry import describe
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.remote import http, retries
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import FolderSource
from deltafin.tiers.system.files import partial_path
from support.hub import FAULTS
from support.loopback import Answer, LoopbackServer
from support.running import catalog_of, flip_bit

REPO = "test/granite"
MODEL = "0123456789abcdef"


class Bench:
    """A source, and the checkpoint to compare its units with."""

    def __init__(self, folder):
        self.folder, self.catalog = folder, catalog_of(folder)
        self.unit = len(self.catalog) - 1
        self.slot = memoryview(mmap.mmap(-1, slot_size(self.catalog)))

    def load(self, source, unit=None):
        """The result, once its bytes are seen to be right."""
        unit = self.unit if unit is None else unit
        self.slot[:] = bytes(len(self.slot))
        loaded = source.load(unit, self.slot, Hub())
        for start, (file, offset, length) in zip(
            loaded.starts, self.catalog.extents_of(unit), strict=True
        ):
            expected = (self.folder / self.catalog.files[file]).read_bytes()
            assert self.slot[start : start + length] == expected[offset : offset + length]
        return loaded


@pytest.fixture
def bench(hub, tiny_granite, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.0,) * 3)
    monkeypatch.setattr(http, "TIMEOUT", urllib3.Timeout(2.0))
    bench = Bench(tiny_granite)
    bench.repo = HubRepo(REPO, hub.publish(REPO, tiny_granite), Hub(hub.url, "secret"))
    bench.drives = DriveSet(Home(tmp_path))
    bench.drives.prepare()
    bench.drives.look()
    bench.root = bench.drives.own.root

    def source():
        replicas = Replicas(bench.drives, MODEL, bench.catalog, Checksums(tmp_path / "checksums"))
        heat = np.zeros(len(bench.catalog.of_kind(Kind.EXPERT)), np.float32)
        return RepoSource(replicas, Install(tmp_path), heat, lambda _: bench.repo)

    bench.source = source
    bench.path = lambda unit: UnitFiles(MODEL, bench.catalog).path(bench.root, unit)
    return bench


def test_what_is_fetched_once_needs_no_network_again(bench, hub):
    units = range(len(bench.catalog))
    source = bench.source()
    assert {bench.load(source, unit).tier for unit in units} == {"remote"}
    assert sum(request.bytes_sent for request in hub.requests) == bench.catalog.sizes.sum()
    assert sum(request.method == "HEAD" for request in hub.requests) == 1
    hub.stop()
    source = bench.source()
    assert {bench.load(source, unit).tier for unit in units} == {"drive"}
    assert stat.S_IMODE(bench.path(0).stat().st_mode) == 0o600


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_of_the_hub_is_retried(bench, hub, fault):
    hub.fail_next(fault)
    assert bench.load(bench.source()).tier == "remote"
    assert bench.load(bench.source()).tier == "drive"


@pytest.mark.parametrize("fault", ["ignore-range", "short", "wrong-range", "500"])
def test_a_lasting_fault_of_the_hub_stores_nothing(bench, hub, fault):
    hub.fail_next(fault, 100)
    with pytest.raises(StoreError, match=r"Unit L\d+-E\d+ is not on the drive, and test/granite"):
        bench.load(bench.source())
    assert not bench.source().local().any()


def test_an_expired_address_is_resolved_again(bench, hub):
    bench.load(bench.source(), 0)
    hub.expire()
    assert bench.load(bench.source()).tier == "remote"
    assert 403 in [request.status for request in hub.requests]


def test_the_token_goes_to_the_hub_and_to_no_other_host(bench, hub):
    hub.token = "secret"
    bench.load(bench.source())
    sent = {(request.host in hub.url, request.authorization) for request in hub.requests}
    assert sent == {(True, "Bearer secret"), (False, None)}
    with pytest.raises(ModelError, match="is gated"):
        HubRepo(REPO, "main", Hub(hub.url)).commit()


def _zero_block(path, other):
    data = path.read_bytes()
    path.write_bytes(bytes(512) + data[512:])


DAMAGE = {
    "flipped bit": lambda path, other: flip_bit(path, 100),
    "zeroed block": _zero_block,
    "truncated": lambda path, other: os.truncate(path, 1000),
    "swapped": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_unit_is_set_aside_and_fetched_again(bench, hub, damage):
    source, path = bench.source(), bench.path(bench.unit)
    bench.load(source), bench.load(source, bench.unit - 1)
    damage(path, bench.path(bench.unit - 1))
    healed = bench.load(source)
    assert healed.tier == "remote"
    assert "was damaged" in healed.warning
    assert bench.load(source).tier == "drive"

    damage(path, bench.path(bench.unit - 1))
    hub.stop()
    with pytest.raises(StoreError, match=f"{path.name} was damaged"):
        bench.load(source)
    assert (path.exists(), path.with_suffix(".bad").exists()) == (False, True)


def test_a_failed_write_leaves_no_file_and_the_unit_is_still_served(bench, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in bench.load(bench.source()).warning
    assert [path.name for path in bench.root.rglob("*.*")] == ["drive.json"]


def test_what_a_crash_left_half_written_is_swept(bench):
    bench.load(bench.source())
    litter = bench.path(bench.unit).with_name("L0-E0.unit.1234.partial")
    litter.write_bytes(b"half")
    assert bench.source().is_local(bench.unit)
    assert not litter.exists()


def test_the_writer_sweeps_a_drive_but_for_what_a_living_process_writes(bench, tmp_path):
    litter = bench.root / "drive.json.0a.partial", partial_path(bench.root / "drives.json")
    for path in litter:
        path.touch()
    for is_writer in (False, True):
        DriveSet(Home(tmp_path), is_writer).look()
        assert [path.exists() for path in litter] == [not is_writer, True]


def test_a_drive_of_a_newer_format_is_refused_untouched(bench):
    marker = bench.root / "drive.json"
    marker.write_text('{"version": 2}')
    with pytest.raises(StoreError, match=r"has format 2.*upgrade"):
        bench.drives.prepare()
    assert marker.read_text() == '{"version": 2}'


@pytest.fixture
def in_place(tiny_granite, tmp_path):
    folder = Folder(shutil.copytree(tiny_granite, tmp_path / "model"))
    catalog = describe(folder, lambda done, total: None).catalog
    bench = Bench(folder.path)
    manifest = Manifest(1, folder.name, "granitemoe", stamps=folder.stamps)
    bench.source = lambda: FolderSource(manifest, catalog, tmp_path, DriveSet(Home(tmp_path)))
    bench.shard = folder.path / "model.safetensors"
    return bench


def test_a_folder_that_rots_after_its_first_read_is_noticed(in_place):
    in_place.load(in_place.source())
    flip_bit(in_place.shard, in_place.catalog.extents_of(in_place.unit)[0].offset)
    with pytest.raises(StoreError, match=r"Unit L\d+-E\d+ .* differs from when it was first read"):
        in_place.load(in_place.source())


def test_a_damaged_ledger_does_not_condemn_good_weights(in_place, tmp_path):
    in_place.load(in_place.source())
    checksums = tmp_path / "checksums"
    flip_bit(checksums, checksums.stat().st_size - 12)
    assert in_place.load(in_place.source()).tier == "drive"


def test_a_shard_that_is_replaced_while_in_use_is_refused(in_place):
    source = in_place.source()
    os.utime(in_place.shard, ns=(1, 1))
    with pytest.raises(StoreError, match="changed while it was in use"):
        in_place.load(source)


@pytest.mark.linux
@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_file_system_that_refuses_direct_reads_is_read_buffered(in_place, monkeypatch, call):
    source, real, calls = in_place.source(), getattr(os, call), []
    in_place.load(source)

    def refusing_once(*args):
        calls.append(args)
        if len(calls) == 1:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(*args)

    monkeypatch.setattr(os, call, refusing_once)
    assert in_place.load(source).tier == "drive"
    assert len(calls) >= 2


def test_a_mirror_path_is_asked_for_the_pinned_revision(bench, hub, tiny_granite):
    pinned = bench.repo.revision
    hub.publish(REPO, tiny_granite)
    mirrored = HubRepo("other/name", pinned, Hub(hub.url, path=f"{REPO}/resolve/main"))
    assert mirrored.small_file("config.json")
    assert pinned in hub.requests[-1].path


def test_a_mirror_that_serves_another_revision_is_refused():
    def respond(request):
        return Answer(200, {"X-Repo-Commit": "b" * 40}, 2, [b"{}"])

    server = LoopbackServer(respond)
    with pytest.raises(StoreError, match="serves revision bbbb"):
        HubRepo(REPO, "a" * 40, Hub(server.url)).small_file("config.json")
    server.stop()


def test_a_proxy_carries_the_requests(monkeypatch):
    asked = []

    def respond(request):
        asked.append(request.path)
        return Answer(200, {}, 2, [b"{}"])

    proxy = LoopbackServer(respond)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)
    assert HubRepo(REPO, "a" * 40, Hub("http://hub.invalid")).small_file("config.json") == b"{}"
    assert asked[0].startswith("http://hub.invalid/")
    proxy.stop()


@pytest.mark.parametrize(
    ("status", "asking", "pause"),
    [
        (429, {"Retry-After": "41"}, 41),
        (503, {"Retry-After": "41"}, 41),
        (429, {"RateLimit": '"resolvers";r=0;t=41'}, 41),
        (429, {"RateLimit": '"api";r=7;t=290, "resolvers";r=0;t=41'}, 41),
        (429, {"RateLimit": '"resolvers";r=2900;t=290'}, retries.PAUSES[0]),
        (502, {"RateLimit": '"resolvers";r=0;t=290'}, retries.PAUSES[0]),
    ],
)
def test_only_a_pause_that_is_asked_for_is_long(monkeypatch, status, asking, pause):
    answers, pauses = [Answer(200, {}, 2, [b"{}"]), Answer(status, asking)], []
    server = LoopbackServer(lambda request: answers.pop())
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))
    assert HubRepo(REPO, "a" * 40, Hub(server.url)).small_file("config.json") == b"{}"
    assert pauses == [pause]
    server.stop()


def test_a_needed_download_does_not_wait_for_the_memory_of_guessed_ones(bench, monkeypatch):
    monkeypatch.setattr("deltafin.tiers.sources.source.SCRATCH", 0)
    source, begun, over = bench.source(), threading.Semaphore(0), threading.Event()
    load = source.load

    def stalling(unit, slot, hub, is_guess):
        if is_guess:
            begun.release()
            over.wait()
        return load(unit, slot, hub, is_guess)

    def fetch(unit, is_guess):
        slot = memoryview(mmap.mmap(-1, len(bench.slot)))
        return source.load_packed(unit, slot, Hub(), is_guess).tier

    source.load = stalling
    with ThreadPoolExecutor(3) as threads:
        try:
            for number in (1, 2):
                threads.submit(fetch, bench.unit - number, True)
                assert begun.acquire(timeout=30)
            assert threads.submit(fetch, bench.unit, False).result(30) == "remote"
        finally:
            over.set()
