"""A vision tower is kept, checked, moved and removed with its model."""

import shutil

import pytest
from msgspec.structs import replace

from deltafin.daemon.protocol import Remove, Setup, Verify
from deltafin.daemon.protocol.jobs import FetchTower, ForgetImport
from deltafin.tiers.census import survey
from deltafin.tiers.errors import StoreError
from support.running import flip_bit
from support.store import REPO, contents, unit_files
from support.towers import tower_shards
from support.vision import make_seeing_k3


@pytest.fixture(scope="module")
def tiny_k3(tmp_path_factory):
    return make_seeing_k3(tmp_path_factory.mktemp("seeing"))


def tower(store):
    return store.opener.open(replace(store.request, is_tower=True), lambda *_: None, "use")


def tiers(store):
    return set(store.read(model=tower(store)))


def stored(root):
    return {k: path for top in root.rglob("*-tower") for k, path in unit_files(top).items()}


def test_it_changes_nothing_of_its_model_and_goes_with_it(store, home):
    store.run(Setup, "stream")
    before = contents(home.root)
    store.run(FetchTower)
    after = contents(home.root)
    assert {path: data for path, data in after.items() if "-tower" not in str(path)} == before
    assert len(tower(store).repo.install.record.checked) == 2
    assert tiers(store) == {"drive"}
    store.run(Remove)
    assert not list(home.root.rglob("*-tower")) and survey(home).strays == []
    store.run(Setup, "stream")
    store.run(FetchTower)
    assert stored(home.drive) and tiers(store) == {"drive"}


def test_verify_finds_and_repairs_its_damage(store, home):
    store.run(Setup, "stream")
    assert not any("tower" in line for line in store.run(Verify).lines)
    store.run(FetchTower)
    edition, (flipped, lost, *_) = tower(store).edition, stored(home.drive).values()
    flip_bit(flipped, 9)
    lost.unlink()
    assert len(store.run(Verify).problems) == 2
    assert store.run(Verify, repair=True).problems == []
    assert (tiers(store), tower(store).edition) == ({"drive"}, edition)


def test_an_import_gives_the_shards_that_it_has_and_a_wrong_one_is_mended(store, home, tmp_path):
    folder = shutil.copytree(store.checkpoint, tmp_path / "files")
    first, second = tower_shards(folder)
    second.unlink()
    flip_bit(first, first.stat().st_size - 1)
    store.import_(folder, REPO)
    edition, catalog = tower(store).edition, tower(store).catalog
    lines = store.run(FetchTower).lines
    assert f"{first.name} was damaged" in lines[1] and tower(store).edition != edition
    assert len(stored(home.drive)) == catalog.layers.count(1) + 1 < len(catalog)
    assert tiers(store) == {"drive"} and store.run(FetchTower).lines == []
    store.do(ForgetImport(str(folder)))
    assert tiers(store) == {"drive", "remote"}


def test_an_import_serves_without_the_network_and_is_called_unverified(store, hub, home):
    store.import_(store.checkpoint, REPO)
    hub.stop()
    assert "unverified" in store.run(FetchTower).problems[0]
    assert tiers(store) == {"drive"} and not stored(home.drive)


@pytest.mark.slow
def test_it_moves_between_drives_and_outlives_its_home(store, home, hub, volume):
    store.run(Setup, "stream")
    store.run(FetchTower)
    keys = set(stored(home.drive))
    store.drives("add", volume)
    store.drives("remove", home.root)
    assert (set(stored(volume)), stored(home.drive)) == (keys, {})
    shutil.rmtree(home.root)
    home.prepare()
    store.restart()
    hub.requests.clear()
    store.drives("add", volume)
    store.drives("add", home.root)
    store.drives("remove", volume)
    assert set(stored(home.drive)) == keys and list(volume.iterdir()) == []
    assert tiers(store) == {"drive"} and hub.requests == []


@pytest.mark.slow
def test_units_whose_record_is_lost_everywhere_are_taken_back(store, home, volume):
    store.run(Setup, "stream", drives=[str(volume)])
    store.run(FetchTower)
    store.drives("rebalance")
    for path in [*home.root.rglob("*-tower/**/model.json"), *volume.rglob("*-tower/*/model.json")]:
        path.unlink()
    store.restart()
    with pytest.raises(StoreError, match="`deltafin verify` makes it again"):
        store.drives("remove", volume)
    assert store.run(Verify).problems == []
    store.drives("remove", volume)
    assert tiers(store) == {"drive"}


@pytest.mark.slow
def test_room_is_checked_before_the_download(store, home, hub, volume, mount):
    mount("size=200m")
    store.run(Setup, "stream", drives=[str(volume)])
    store.drives("remove", home.root)
    tower(store)
    (volume / "filler").write_bytes(bytes(shutil.disk_usage(volume).free - 20_000))
    hub.requests.clear()
    with pytest.raises(StoreError, match="no room for the vision tower: free"):
        store.run(FetchTower)
    assert hub.requests == []
    # Below the floor that experts leave.
    (volume / "filler").write_bytes(bytes((volume / "filler").stat().st_size - 1_000_000))
    store.run(FetchTower)
    assert tiers(store) == {"drive"}
