"""Experts get replicas where there is room, and those give way when the room is needed."""

import contextlib

import pytest

from deltafin.daemon.jobs.idle import IdleJobs
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.jobs.surplus import SpareRoom
from deltafin.daemon.protocol import Open, Setup
from deltafin.daemon.protocol.jobs import Warm
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives import volumes
from support.running import flip_bit
from support.store import Store, unit_files

OTHER = "test/other"
FLOOR = 100_000


@pytest.fixture
def disks(home, tmp_path, monkeypatch):
    """Call it to make the home or another folder a volume of so many bytes above its floor."""
    sizes, real = {}, volumes.read_space

    def read_space(folder):
        root = next((root for root in sizes if folder.is_relative_to(root)), None)
        if root is None:
            return real(folder)
        return volumes.Space(sizes[root] + FLOOR - taken(root), FLOOR, 4096, hash(root))

    def make(root, size):
        root.mkdir(parents=True, exist_ok=True)
        sizes[root] = size
        return root

    monkeypatch.setattr(volumes, "read_space", read_space)
    return make


def taken(folder):
    size = 0
    for path in folder.rglob("*.unit"):
        with contextlib.suppress(FileNotFoundError):
            size += -(-path.stat().st_size // 4096) * 4096
    return size


def doubled(store):
    """The keys of the units that both drives have."""
    model = store.open()
    replicas = model.source.replicas
    units = range(len(model.catalog))
    return {model.catalog.key(unit) for unit in units if len(replicas.holders(unit)) > 1}


@pytest.fixture
def mirrored(store, disks, volume):
    """The model is whole on both drives. Gives its size on one."""
    store.run(Setup)
    size = taken(store.home.drive)
    disks(store.home.root, 2 * size), disks(volume, 2 * size)
    store.drives("add", volume)
    assert unit_files(volume).keys() == unit_files(store.home.drive).keys()
    return size


@pytest.fixture
def other(store, hub):
    """A second model of the same size, in the same daemon."""
    hub.publish(OTHER, store.checkpoint, "1" * 40)
    other = Store(store.home, hub, store.checkpoint, OTHER)
    other.opener = store.opener
    return other


@pytest.mark.slow
def test_replicas_give_way_to_another_model_and_only_as_far_as_it_needs(
    store, other, mirrored, disks, volume, hub
):
    for root in (store.home.root, volume):
        disks(root, int(1.3 * mirrored))
    before = doubled(store)
    other.run(Setup, dry_run=True)
    assert (other.plan.mode, doubled(store)) == ("full", before)
    assert other.plan.bytes_displaced > mirrored / 4
    assert sum(map(sum, other.plan.placed.values())) >= other.plan.bytes_to_store
    other.run(Setup)
    assert 0 < len(doubled(store)) < len(before)
    hub.stop()
    assert set(store.read()) == set(other.read()) == {"drive"}


@pytest.mark.slow
def test_replicas_give_way_to_what_a_removed_drive_held(
    store, other, mirrored, disks, volume, tmp_path, hub
):
    for root in (store.home.root, volume):
        disks(root, int(1.1 * mirrored))
    third = disks(tmp_path / "third", int(1.05 * mirrored))
    store.opener.drives.add(third)
    other.run(Setup, "full")
    store.drives("remove", third)
    hub.stop()
    assert not unit_files(third)
    assert set(store.read()) == set(other.read()) == {"drive"}


def test_replicas_give_way_to_the_int8_spine(store, mirrored, disks, volume):
    for root in (store.home.root, volume):
        disks(root, mirrored + 2 * FLOOR)
    assert "int8 spine is built" in " ".join(store.run(Setup, spine="int8").lines)
    assert set(store.read(model=store.opener.known(store.request.model))) == {"drive"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["warm", "int8", "pack", "beside a damaged model"])
def test_no_command_lacks_the_room_that_replicas_hold(
    store, other, mirrored, disks, volume, hub, command
):
    if command == "beside a damaged model":
        hub.publish("test/third", store.checkpoint, "2" * 40)
        third = Store(store.home, hub, store.checkpoint, "test/third")
        third.opener = store.opener
        third.run(Setup, "stream")
        for path in store.home.root.parent.rglob(f"{third.open().id}/**/install.json"):
            path.write_text("{")
        store.restart()
        other.opener, third = store.opener, None
    for root in (store.home.root, volume):
        disks(root, taken(root) + mirrored // (20 if command == "pack" else 3))
    store.opener.drives.look()
    if command == "pack":
        other.request = Open(str(store.checkpoint), hub.url)
        assert "A packed spine takes" in " ".join(other.run(Setup, pack=True).lines)
    elif command == "warm":
        other.run(Setup, "stream", cap=2 * mirrored)
        other.run(Warm, other.open().catalog.of_kind(Kind.EXPERT).tolist())
    else:
        other.run(Setup, "full", spine="int8" if command == "int8" else None)
    hub.stop()
    other.request = Open(other.request.model, hub.url, spine="original")
    assert set(store.read()) == set(other.read()) == {"drive"}


@pytest.mark.slow
def test_two_models_come_to_rest_on_a_new_drive_and_both_get_their_share(
    store, other, disks, volume
):
    store.run(Setup), other.run(Setup)
    size = taken(store.home.drive)
    disks(store.home.root, 2 * size), disks(volume, int(0.7 * size))
    store.drives("add", volume)
    store.drives("rebalance")
    inodes = {path: path.stat().st_ino for path in volume.rglob("*.unit")}
    store.drives("rebalance")
    assert inodes == {path: path.stat().st_ino for path in volume.rglob("*.unit")}
    assert all(taken(folder) > size / 8 for folder in volume.glob("*/*/"))


def test_the_coldest_give_way_when_something_else_fills_a_drive(store, mirrored, disks, volume):
    model, before = store.open(), doubled(store)
    experts = model.catalog.of_kind(Kind.EXPERT).tolist()
    model.heat.values.ravel()[:] = range(len(experts))
    idle = IdleJobs(store.home, store.opener, JobRunner(), lambda call: call(), lambda: 0)
    idle.look()
    assert doubled(store) == before
    disks(volume, mirrored)
    store.opener.drives.look()
    idle.look()
    gone = before - unit_files(volume).keys()
    assert gone == set(map(model.catalog.key, experts[: len(gone)]))
    assert FLOOR * 0.8 < mirrored - taken(volume) < FLOOR * 2
    assert unit_files(store.home.drive).keys() == before


def test_no_copy_gives_way_to_one_that_is_damaged(store, mirrored, volume, hub):
    hub.stop()
    for path in list(unit_files(store.home.drive).values())[::3]:
        flip_bit(path, 100)
    assert not SpareRoom(store.opener, lambda: None).free_on(
        store.opener.drives.find(volume), 9 * mirrored
    )
    assert 0 < taken(volume) < mirrored / 2
    assert set(store.read()) == {"drive"}


def test_a_layers_reads_go_to_the_copies_that_were_chosen_for_them(store, mirrored, volume):
    model = store.open()
    replicas, units = model.source.replicas, list(model.catalog.expert_ranges[1])
    slow, fast = store.opener.drives.all
    slow.throughput.speed, fast.throughput.speed = 1e9, 3e9
    model.source.balance(units)
    # From here on each read by itself would choose the other drive.
    slow.throughput.speed = 1e12
    reads = [replicas.direct(unit, replicas.packed()[unit]) for unit in units]
    assert sum(str(volume).encode() in read.moves[0][0][0] for read in reads) == 6
