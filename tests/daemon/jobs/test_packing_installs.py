"""`setup --pack`: in place for an install, and beside a folder or an import."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest
from msgspec.structs import replace

from deltafin.client import DeltafinError, load
from deltafin.client.control.launch import start_daemon
from deltafin.daemon.protocol import Open, Setup, Verify, find_daemon
from deltafin.daemon.protocol.jobs import Remove
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.drives import unit_files as unit_files_module
from deltafin.tiers.drives import volumes
from deltafin.tiers.drives.drive import COPIES
from deltafin.tiers.installed.install import Install
from deltafin.tiers.system import files
from support.checkpoints import make_granite, make_partly_packing
from support.running import (
    Notes,
    catalog_of,
    command,
    flip_bit,
    run,
    started,
    stored_sizes,
    wait_until,
)
from support.store import REPO, Store, contents, unit_files

PLAIN = ["L0-M1", "L1-E3"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return make_partly_packing(tmp_path_factory.mktemp("mixed"), PLAIN)


@pytest.fixture
def store(store, hub, mixed):
    store.checkpoint = mixed
    hub.publish(REPO, mixed)
    return store


def install_plain(store, *arguments, **options):
    """As the first release does."""
    store.do(Setup(replace(store.request, pack=False), *arguments, **options))
    store.restart()
    assert not packed_keys(store.home.root)


def packed_keys(folder):
    return {key for key, path in unit_files(folder).items() if path.read_bytes()[-12] == 2}


def packing_keys(folder, *kinds):
    catalog = catalog_of(folder)
    shrinks = (stored_sizes(catalog) < catalog.sizes) & catalog.is_of(*(kinds or Kind))
    return {catalog.key(unit) for unit in range(len(catalog)) if shrinks[unit]} - set(PLAIN)


def test_an_install_is_packed_in_place_with_no_download_and_still_has_the_hubs_hash(
    store, hub, home, mixed, volume
):
    install_plain(store, drives=[str(volume)])
    folder, before = store.open().folder, sum(census(home)[0].bytes_on_drives.values())
    assert Install(folder).record.version == 1
    untouched, _ = contents(home.drive), hub.requests.clear()
    assert "become" in store.run(Setup, pack=True, dry_run=True).lines[0]
    assert contents(home.drive) == untouched
    assert (
        store.run(Setup, pack=True).lines[-1] == "2 units would not shrink, and stay as they are."
    )
    assert packed_keys(home.drive) | packed_keys(volume) == packing_keys(mixed)
    assert packed_keys(volume) == packing_keys(mixed) & set(unit_files(volume))
    assert not hub.requests and Install(folder).record.version == 2
    assert sum(census(home)[0].bytes_on_drives.values()) < 0.8 * before
    store.restart()
    assert (set(store.read()), store.warnings) == ({"drive"}, [])
    assert store.run(Verify).lines[-1] == "1 of 1 shards are whole with the hub's SHA-256."


def test_a_streaming_install_stays_one_and_may_be_mixed(store, hub, home):
    install_plain(store, "stream")
    expert = len(store.open().catalog) - 1
    store.read([expert])
    assert packed_keys(home.drive) == {"L2-E11"}
    hub.stop()
    store.run(Setup, pack=True)
    assert (census(home)[0].mode, census(home)[0].experts_local) == ("stream", 1)


def test_the_old_file_stays_if_the_new_one_does_not_read_back(store, home, monkeypatch):
    def stored():
        return {
            path: data for path, data in contents(home.drive).items() if COPIES not in path.parts
        }

    install_plain(store)
    before, sync = stored(), files.sync

    def spoiling(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            os.pwrite(descriptor, b"wrong", 100)
        sync(descriptor)

    monkeypatch.setattr(files, "sync", spoiling)
    with pytest.raises(DeltafinError, match=r"gives back other bytes.*Nothing is lost"):
        store.run(Setup, pack=True)
    assert stored() == before


def test_a_damaged_unit_is_named_and_the_others_are_packed(store, hub, home, mixed):
    install_plain(store)
    flip_bit(unit_files(home.drive)["L0-E2"], 9)
    hub.requests.clear()
    with pytest.raises(DeltafinError, match=r"L0-E2.*verify --repair"):
        store.run(Setup, pack=True)
    assert not hub.requests and packed_keys(home.drive) == packing_keys(mixed) - {"L0-E2"}
    store.run(Verify, repair=True)
    assert packed_keys(home.drive) == packing_keys(mixed)


def test_a_reader_that_has_not_heard_of_the_conversion_takes_nothing_for_damage(store, home, hub):
    install_plain(store)
    earlier = store.open()
    Store(home, hub, store.checkpoint).run(Setup, pack=True)
    assert (set(store.read(model=earlier)), store.warnings) == ({"drive"}, [])


def test_a_side_list_that_is_damaged_under_a_good_checksum_is_refused(store, home, monkeypatch):
    store.run(Setup)
    model = store.open()
    unit, replicas = len(model.catalog) - 1, model.source.replicas
    slot = replicas.packing.scratch(unit)
    replicas.read(unit, slot, [], stays_packed=True)
    index = replicas.packing.layout(unit).pieces[0].index_start
    slot[index : index + 4] = b"\xff" * 4
    spoiled = unit_files_module.Contents(slot, [0], replicas.checksums.recorded(unit), True)
    replicas.unit_files.write(home.drive, unit, spoiled)
    assert "its side list is damaged" in store.run(Verify).problems[0]


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_folder_gets_a_packed_spine_beside_it(store, home, mixed, tmp_path, volume, is_imported):
    folder = store.checkpoint = shutil.copytree(mixed, tmp_path / "weights")
    before, spine = contents(folder), packing_keys(mixed, Kind.MATRIX)
    if is_imported:
        store.import_(folder, REPO)
    else:
        store.request = Open(str(folder), store.request.endpoint)
    said = " ".join(store.run(Setup, pack=True).lines)
    assert "A packed spine takes" in said and "three quarters of the time" in said
    assert packed_keys(home.drive) == set(unit_files(home.drive)) == spine
    assert sum(census(home)[0].bytes_on_drives.values()) > 0 and contents(folder) == before
    assert store.open().source.packed().sum() == len(spine)
    flip_bit(unit_files(home.drive)["L1-M0"], 9)
    assert "L1-M0" in store.run(Verify).problems[0]
    assert not store.run(Verify, repair=True).problems
    unit_files(home.drive)["L2-M0"].unlink()
    store.restart()
    store.run(Verify, repair=True)
    assert is_imported or packed_keys(home.drive) == spine
    store.drives("add", volume)
    store.drives("remove", home.root)
    assert packed_keys(volume) >= spine - {"L1-M0", "L2-M0"} and not store.run(Verify).problems
    store.run(Remove)
    assert not unit_files(volume) and contents(folder) == before


def test_without_room_for_a_packed_spine_nothing_is_built(store, home, mixed, monkeypatch):
    store.request = Open(str(mixed), store.request.endpoint)
    monkeypatch.setattr(volumes, "read_space", lambda _: volumes.Space(100_000, 0, 4096))
    with pytest.raises(DeltafinError, match="no room for the packed spine: free"):
        store.run(Setup, pack=True)
    assert not unit_files(home.root)


@pytest.mark.slow
@pytest.mark.parametrize("pack", ["off", "on"])
def test_start_up_says_once_what_packing_would_gain(home, hub, tiny_granite, monkeypatch, pack):
    hub.publish(REPO, tiny_granite)
    assert not run("deltafin", "setup", REPO, env=os.environ | {"DELTAFIN_PACK": pack}).returncode
    load(REPO).close()  # It tells nobody.
    for expected in (pack == "off", False):
        load(REPO, observer=(notes := Notes())).close()
        assert sum(f"setup {REPO} --pack" in line for line in notes.informed) == expected


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.stress)])
@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_sigkill_at_any_moment_of_the_conversion_loses_nothing(home, hub, tmp_path, kills):
    shape = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 64}
    hub.publish(REPO, folder := make_granite(tmp_path / "model", **shape))
    store, rng, every = Store(home, hub, folder), random.Random(kills), packing_keys(folder)
    every |= set(PLAIN)
    install_plain(store)
    plain = contents(home.drive)
    hub.stop()
    while kills:
        inodes = {path: path.stat().st_ino for path in unit_files(home.drive).values()}
        address, _ = start_daemon(home, None, on_demand=False)
        with started(command("deltafin", "setup", REPO, "--pack"), stderr=subprocess.DEVNULL):
            wait_until(lambda: any(p.stat().st_ino != n for p, n in inodes.items()))  # noqa: B023
            time.sleep(rng.uniform(0, 0.03))
            os.kill(address.pid, signal.SIGKILL)
        wait_until(lambda: not find_daemon(home))
        # Only one that struck in the middle counts.
        kills -= (done := packed_keys(home.drive)) != every
        store.restart()
        assert (set(store.read()), store.warnings) == ({"drive"}, [])
        if len(done) > 0.8 * len(every) or not kills:
            store.run(Setup, pack=True)
            assert packed_keys(home.drive) == every and set(store.read()) == {"drive"}
            assert not list(home.root.rglob("*.partial"))
            for path, data in plain.items():
                path.write_bytes(data)
