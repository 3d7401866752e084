"""Several drives: where units go, and what happens when one fails."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deltafin.client import DeltafinError, load
from deltafin.daemon.jobs import hashes
from deltafin.daemon.protocol import Remove, Setup, Verify, find_daemon
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import survey
from deltafin.tiers.drives import speed, throughput, volumes
from support import impatient_daemon
from support.running import flip_bit, run, run_json, started, stored_sizes, wait_until
from support.stock import stock_greedy
from support.store import REPO, contents, unit_files

pytestmark = pytest.mark.usefixtures("single_copies")


def spine_keys(store):
    catalog = store.open().catalog
    return {catalog.key(unit) for unit in catalog.of_kind(Kind.RESIDENT, Kind.LOOKUP, Kind.MATRIX)}


def test_a_drive_takes_its_share_and_gives_all_back_without_the_network(store, hub, volume):
    store.run(Setup)
    everything, spine = set(unit_files(store.home.drive)), spine_keys(store)
    hub.stop()
    (volume / ".DS_Store").write_bytes(b"Finder")
    store.drives("add", volume)
    inside, outside = set(unit_files(store.home.drive)), set(unit_files(volume))
    assert (inside | outside, inside & outside) == (everything, spine)
    assert 0.4 <= len(outside - spine) / len(everything - spine) <= 0.6
    for path in list(unit_files(volume).values()):
        path.with_name(f"._{path.name}").write_bytes(b"Finder")

    inodes = {path: path.stat().st_ino for path in unit_files(volume).values()}
    store.restart()
    store.drives("rebalance")
    assert inodes == {path: path.stat().st_ino for path in unit_files(volume).values()}
    assert set(store.read()) == {"drive"}

    store.drives("remove", store.home.root)
    assert (unit_files(store.home.drive), set(unit_files(volume))) == ({}, everything)
    with pytest.raises(DeltafinError, match="is the only drive"):
        store.drives("remove", volume)
    store.drives("add", store.home.root)
    store.drives("remove", volume)
    assert (set(unit_files(store.home.drive)), unit_files(volume)) == (everything, {})
    assert [drive.is_home for drive in survey(store.home).drives] == [True]
    assert set(store.read()) == {"drive"}


@pytest.mark.slow
def test_setup_puts_the_spine_on_the_faster_drive_when_there_is_room_for_one_copy(
    store, volume, monkeypatch
):
    catalog = store.open("look").catalog
    sizes = volumes.Space().taken(stored_sizes(catalog))
    room = int(sizes.sum() - sizes[catalog.of_kind(Kind.EXPERT)].sum() * 0.9)

    def space(folder):
        root = volume if volume in (folder, *folder.parents) else store.home.root
        used = sum(path.stat().st_blocks * 512 for path in unit_files(root).values())
        return volumes.Space(room - used, 0, 4096, device=len(str(root)))

    monkeypatch.setattr(volumes, "read_space", space)
    monkeypatch.setattr(speed, "measure", lambda folder: 3e9 if folder.parent == volume else 1e9)
    monkeypatch.setattr(volumes, "mounted", lambda: [volume])
    store.run(Setup, dry_run=True)
    assert (store.plan.mode, store.plan.volumes) == ("stream", {str(volume): room})
    assert store.plan.bytes_to_free == sizes.sum() - room
    store.run(Setup, dry_run=True, drives=[str(volume)])
    assert (store.plan.mode, list(volume.iterdir())) == ("full", [])

    store.run(Setup, drives=[str(volume)])
    assert spine_keys(store) <= set(unit_files(volume))
    assert set(store.read()) == {"drive"}
    before = contents(volume)
    with pytest.raises(DeltafinError, match="no room for what"):
        store.drives("remove", volume)
    assert contents(volume) == before


def test_a_new_drive_is_compared_with_the_others_as_they_measure_now(store, volume, monkeypatch):
    first, second = volume / "first", volume / "second"
    first.mkdir(), second.mkdir()
    store.run(Setup, drives=[str(first)])
    store.restart()
    monkeypatch.setattr(speed, "measure", lambda folder: 5e9)
    store.run(Setup, dry_run=True, drives=[str(second)])
    planned = [experts for _, experts in store.plan.placed.values()]
    assert len(planned) == 3 and max(planned) < 1.5 * min(planned)

    store.restart()
    assert [drive.speed for drive in survey(store.home).drives] == [1e9] * 2
    store.drives("add", second)
    assert [drive.speed for drive in survey(store.home).drives] == [5e9] * 3


def test_a_drive_that_cannot_take_the_sample_keeps_its_speed(store, volume, monkeypatch):
    def measure(folder):
        if folder == store.home.drive:
            raise OSError(errno.ENOSPC, "No space left on device")
        return 5e9

    store.run(Setup, drives=[str(volume)])
    monkeypatch.setattr(speed, "measure", measure)
    store.drives("add", volume)
    assert [drive.speed for drive in survey(store.home).drives] == [1e9, 5e9]


def _swap(path, other):
    path.rename(path.with_name("swap"))
    other.rename(path)
    path.with_name("swap").rename(other)


DAMAGE = {
    "flipped bit": lambda path, other: flip_bit(path, 100),
    "zeroed block": lambda path, other: path.write_bytes(bytes(512) + path.read_bytes()[512:]),
    "truncated": lambda path, other: os.truncate(path, 100),
    "swapped": _swap,
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("is_split", [False, True])
def test_a_bad_copy_is_healed_from_the_other_drive(store, hub, volume, monkeypatch, is_split):
    store.run(Setup, "stream", drives=[str(volume)])
    hub.stop()
    if is_split:
        monkeypatch.setattr(throughput, "SMALLEST_PART", 4096)
        monkeypatch.setattr(throughput, "ALIGNMENT", 4096)  # A unit here is one page of a Mac.
    model, files = store.open(), unit_files(store.home.drive)
    units = [u for u in model.catalog.of_kind(Kind.MATRIX) if model.catalog.sizes[u] > 12000][:2]
    paths, good = [files[model.catalog.key(unit)] for unit in units], contents(store.home.drive)
    for name, damage in DAMAGE.items():
        damage(*paths)
        store.warnings.clear()
        for drive in store.opener.drives.all:
            drive.throughput = throughput.Throughput(1e9)
        assert store.read(units, model) == {"drive": 2}
        assert paths[0].name in store.warnings[0], name
        assert contents(store.home.drive) == good, name


def test_verify_checks_every_copy_and_repairs_from_the_other(store, hub, volume):
    store.run(Setup, drives=[str(volume)])
    good, path = contents(volume), unit_files(volume)["L1-M0"]
    flip_bit(path, 7)
    assert [str(path) in problem for problem in store.run(Verify).problems] == [True]
    hub.stop()
    assert "1 came from another copy, and 0" in " ".join(store.run(Verify, repair=True).lines)
    assert contents(volume) == good


def test_draining_keeps_a_copy_whose_twin_is_bad(store, hub, volume):
    store.run(Setup, drives=[str(volume)])
    hub.stop()
    flip_bit(unit_files(store.home.drive)["L1-M0"], 7)
    store.drives("remove", volume)
    assert set(store.read()) == {"drive"}


def test_an_absent_drive_is_neither_refilled_nor_forgotten_unasked(store, volume, tmp_path):
    store.run(Setup, drives=[str(volume)])
    away = shutil.move(volume, tmp_path / "drawer")
    volume.mkdir()
    store.restart()
    assert "Données SSD is absent" in store.open().opened().notes[0]
    for request in (Setup, Remove):
        with pytest.raises(DeltafinError, match=r"is absent.*--forget"):
            store.run(request)
    assert "is absent" in store.run(Verify, repair=True).problems[0]
    store.drives("forget", volume)
    assert list(volume.iterdir()) == []
    assert store.run(Setup, dry_run=True) and store.plan.bytes_to_fetch > 0
    store.run(Setup, drives=[str(away)])
    assert store.plan.bytes_to_fetch == 0


def test_another_drive_at_the_same_path_is_not_written_to(store, volume):
    store.run(Setup, "stream", drives=[str(volume)])
    model, marker = store.open(), volume / "deltafin.noindex/drive.json"
    marker.write_text('{"version": 1, "id": "another"}')
    before = contents(volume)
    assert store.read(model=model)["remote"] > 0
    assert contents(volume) == before
    marker.write_text('{"version": 2}')
    with pytest.raises(DeltafinError, match="later release"):
        store.run(Setup)
    with pytest.raises(DeltafinError, match="has format 2"):
        store.drives("add", volume)


@pytest.mark.parametrize("options", ["remount,ro", "remount,size=1"], ids=["read-only", "full"])
def test_a_drive_that_takes_no_more_is_still_read_and_others_take_the_rest(
    store, volume, mount, options
):
    mount("size=20m")
    store.run(Setup, "stream", drives=[str(volume)])
    model, before = store.open(), contents(volume)
    mount(options.replace("size=1", f"size={shutil.disk_usage(volume).used}"))
    assert store.read(model=model)["remote"] > 0
    assert (set(store.read(model=model)), contents(volume)) == ({"drive"}, before)
    assert survey(store.home).drives[1].state == ("full" if "size" in options else "read-only")
    store.run(Setup)
    store.drives("remove", volume)
    assert set(store.read()) == {"drive"}


def test_with_every_drive_full_reads_go_on_and_say_so(store, volume, mount):
    mount("size=20m")
    store.drives("add", volume)
    store.drives("remove", store.home.root)
    store.run(Setup, "stream")
    model = store.open()
    mount(f"remount,size={shutil.disk_usage(volume).used + 50_000}")
    assert store.read(model=model)["remote"] > 0
    assert "cannot be kept" in store.warnings[-1]
    with pytest.raises(DeltafinError, match="no room for the whole model"):
        store.run(Setup, "full")
    assert list(volume.rglob("*.partial")) == []


def _vanish(volume):
    volume.rename(volume.parents[1] / "unplugged")
    volume.mkdir()


def _hang(volume):
    """Opening a pipe that nobody writes to never returns."""
    shutil.copytree(volume, volume.parents[1] / "unplugged")
    for path in [path for path in volume.rglob("*") if path.is_file()]:
        os.mkfifo(path.with_name("pipe"))
        path.with_name("pipe").replace(path)


def _deny(volume):
    shutil.copytree(volume, volume.parents[1] / "unplugged")
    volume.chmod(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "state"), [(_vanish, "absent"), (_hang, "hung"), (_deny, "denied")]
)
def test_an_answer_outlives_a_drive_which_then_returns_under_another_path(
    store, hub, volume, tiny_k3, fault, state
):
    store.run(Setup, drives=[str(volume)])
    store.opener = None
    expected = stock_greedy(tiny_k3, [1, 2, 3], 8)[0]
    # Root is denied nothing, unless it gives that right up.
    humble = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    store.home.config.write_text('draft = "off"\nsaved_state = "off"\n')
    with started([*humble, sys.executable, impatient_daemon.__file__]):
        wait_until(lambda: find_daemon(store.home))
        with load(REPO) as model:
            reply = model.complete([1, 2, 3], max_new=8)
            next(reply)
            fault(volume)
            assert reply.finish().output_ids == expected
            assert reply.stats.bytes["remote"] > 0
            status = run("deltafin", "status", env=os.environ | {"COLUMNS": "500"})
            assert "Données SSD" in status.stdout and state in status.stdout
            assert fault is not _vanish or list(volume.iterdir()) == []

            moved = volume.with_name(f"{volume.name} 1")
            Path(volume.parents[1] / "unplugged").rename(moved)
            wait_until(lambda: f"{moved} is in use" in store.home.log.read_text())
            hub.stop()
            assert model.complete([9, 8], max_new=8).finish().stats.bytes["remote"] == 0
    volume.chmod(0o700)


@pytest.mark.slow
def test_the_drives_commands(home, volume):
    assert "is not a folder" in run("deltafin", "drives", "add", volume / "typo").stderr
    assert run("deltafin", "drives", "add", volume.name, cwd=volume.parent).returncode == 0
    drives = run_json("deltafin", "drives", "list")["drives"]
    assert [(d["path"], d["state"]) for d in drives] == [
        (str(home.root), "ok"),
        (str(volume), "ok"),
    ]
    assert all(drive["speed"] > 1e6 for drive in drives)
    assert run("deltafin", "drives", "remove", volume).returncode == 0
    assert (json.loads(home.drives.read_text())["added"], list(volume.iterdir())) == ([], [])


def test_a_spoiled_fetch_never_overrules_a_proven_checksum(store, hub, volume, tmp_path):
    store.run(Setup, drives=[str(volume)])
    model = store.open()
    catalog, inside = model.catalog, unit_files(store.home.drive)
    unit = next(unit for unit in range(len(catalog)) if catalog.key(unit) not in inside)
    volume.rename(tmp_path / "drawer")
    file, offset, _ = catalog.extents_of(unit)[0]
    with hub.spoiling(catalog.files[file], offset), pytest.raises(DeltafinError, match="damaged"):
        store.read([unit], model)
    assert store.read([unit], model) == {"remote": 1}


def test_the_homes_store_under_another_path_is_not_a_second_drive(store, volume):
    store.run(Setup)
    store.home.drive.symlink_to(shutil.move(store.home.drive, volume))
    before = contents(volume)
    with pytest.raises(DeltafinError, match="the home's own drive"):
        store.drives("add", volume / "store.noindex")
    assert contents(volume) == before


def test_a_backup_is_not_taken_for_the_drive_and_the_added_path_wins(store, volume, monkeypatch):
    store.run(Setup, "stream", drives=[str(volume)])
    backup = shutil.copytree(volume, volume.with_name(f"{volume.name} backup"))
    monkeypatch.setattr(volumes, "mounted", lambda: list(volume.parent.iterdir()))

    def state():
        store.opener.drives.look()
        return [(drive.path, drive.state) for drive in store.opener.drives.health()][1]

    away = volume.rename(volume.parents[1] / "drawer")
    assert state() == (str(volume), "absent")
    renamed = away.rename(volume.with_name("Renamed"))
    assert state() == (str(renamed), "ok")
    backup.rename(volume)
    assert state() == (str(volume), "ok")


def test_verify_fetches_nothing_when_a_drive_goes_while_it_hashes(store, volume, monkeypatch):
    store.run(Setup, drives=[str(volume)])
    before, real = contents(store.home.drive), hashes.whole_shards

    def then_unplug(*arguments):
        volume.rename(volume.parents[1] / "drawer")
        return real(*arguments)

    monkeypatch.setattr(hashes, "whole_shards", then_unplug)
    with pytest.raises(DeltafinError, match="is absent"):
        store.run(Verify)
    assert contents(store.home.drive) == before


def test_verify_finds_a_unit_that_went_missing_while_no_daemon_ran(store):
    store.run(Setup)
    unit_files(store.home.drive)["L2-E3"].unlink()
    store.restart()
    assert store.run(Verify).problems == ["Unit L2-E3 is missing."]
    assert store.run(Verify, repair=True).problems == []
    assert set(store.read()) == {"drive"}


@pytest.mark.slow
def test_an_exfat_drive_just_works(store, volume, tmp_path):
    if os.geteuid() or not shutil.which("mount.exfat-fuse"):
        pytest.skip("Mounting exFAT needs root and exfat-fuse.")
    image = tmp_path / "image"
    image.touch()
    os.truncate(image, 100 << 20)
    subprocess.run(["mkfs.exfat", "-c", "128K", image], check=True, capture_output=True)
    loop = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    try:
        subprocess.run(["mount.exfat-fuse", loop, volume], check=True, capture_output=True)
        store.run(Setup, drives=[str(volume)])
        store.drives("remove", store.home.root)
        assert (set(store.read()), store.run(Verify).problems) == ({"drive"}, [])
        (volume / "deltafin.noindex/.DS_Store").touch()
        store.drives("add", store.home.root)
        store.drives("remove", volume)
        assert list(volume.iterdir()) == []
    finally:
        subprocess.run(["umount", volume], check=False)
        subprocess.run(["losetup", "--detach", loop], check=True)
