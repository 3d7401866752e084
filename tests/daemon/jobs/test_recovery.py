"""A model's records are checked, come back from the drives, and are never dropped unaccounted."""

import errno
import json
import shutil
from functools import partial

import pytest

from deltafin.daemon.jobs import hashes, idle
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.jobs.verify import verify
from deltafin.daemon.models.usability import unverified
from deltafin.daemon.protocol import Open, Remove, Setup, Verify
from deltafin.daemon.protocol.jobs import ForgetImport
from deltafin.tiers.census import survey
from deltafin.tiers.drives import volumes
from deltafin.tiers.drives.drive import COPIES, LIST
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.default_model import default_name
from deltafin.tiers.system import files
from deltafin.warmer.idleness import MachineActivity
from support.checkpoints import make_granite
from support.running import flip_bit, run, wait_until
from support.serving import TEXT, serving
from support.store import REPO, Store, contents, unit_files


def as_released(home, *drives):
    """Takes out all that the first release did not write."""
    for root in (home.root, *drives):
        for copies in list(root.rglob(COPIES)):
            shutil.rmtree(copies)
        for path in [*root.glob(f"*.noindex/{LIST}"), *root.glob("*.noindex/default.json")]:
            path.unlink()
        for path in root.rglob("*.json"):
            if "checksum" in (fields := json.loads(path.read_text())):
                new = ("checksum", "files", "is_verified", "compared")
                path.write_text(json.dumps({k: v for k, v in fields.items() if k not in new}))


def folder_of(home):
    return next(home.models.glob("*/"))


def change_epsilon(home):
    path = folder_of(home) / "config.json"
    flip_bit(path, path.read_bytes().index(b"e-05") + 3)
    return path


def weights_fetched(hub):
    return [each for each in hub.requests if each.range and each.bytes_sent > 30_000]


def test_a_flipped_bit_in_the_config_is_told_and_mended_without_the_hub(store, hub, home, tiny_k3):
    store.run(Setup)
    hub.stop()
    path = change_epsilon(home)
    assert "config.json is missing or damaged" in survey(home).holdings[0].problem
    (told,) = store.run(Verify, repair=True).mended
    assert told.startswith(f"config.json of {REPO} was missing or damaged, and is restored")
    assert path.read_bytes() == (tiny_k3 / "config.json").read_bytes()


def test_a_file_that_is_damaged_everywhere_comes_from_the_hub_or_stops_the_model(store, hub, home):
    store.run(Setup)
    copies = list(home.root.rglob("tiktoken.model"))
    right = copies[0].read_bytes()
    for is_online in (True, False):
        for path in copies:
            path.write_bytes(b"")
        if is_online:
            store.open()
            assert [path.read_bytes() for path in copies] == [right] * 2
            hub.stop()
    with pytest.raises(DeltafinError, match=r"tiktoken\.model of .* has no copy.*network"):
        store.open()


@pytest.mark.parametrize("way", ["drives add", "setup --drive", "by itself"])
def test_a_lost_home_comes_back_from_one_of_its_drives(way, store, hub, home, volume, monkeypatch):
    (other := volume.with_name("other")).mkdir()
    store.run(Setup, "stream", drives=[str(volume), str(other)], cap=50_000_000, spine="int8")
    store.drives("remove", home.root)
    store.read()
    before = survey(home).holdings
    shutil.rmtree(home.root)
    hub.publish(REPO, store.checkpoint)  # Its `main` has moved since.
    hub.requests.clear()
    store = Store(home, hub, store.checkpoint)
    if way == "drives add":
        store.drives("add", volume)
    elif way == "setup --drive":
        store.run(Setup, "stream", drives=[str(volume)])
    else:
        monkeypatch.setattr(volumes, "mounted", lambda: [volume])
    assert set(store.read()) == {"drive"}
    (after,) = survey(home).holdings
    assert (after.id, after.cap, after.forms) == (before[0].id, 50_000_000, before[0].forms)
    assert (default_name(home), weights_fetched(hub), unit_files(home.drive)) == (REPO, [], {})


def test_the_models_of_another_living_home_are_left_to_it(store, hub, volume, tmp_path):
    store.run(Setup, drives=[str(volume)])
    before, second = contents(volume), Store(Home(tmp_path / "second"), hub, store.checkpoint)
    second.drives("add", volume)
    assert survey(second.home).holdings == survey(second.home).strays == []
    second.drives("remove", volume)
    assert contents(volume) == before


def test_a_drive_that_was_given_up_does_not_turn_a_deleted_spine_on_again(store, home, volume):
    store.run(Setup, drives=[str(volume)], spine="int8")
    store.drives("forget", volume)
    store.run(Setup, spine="original")
    store.drives("add", volume)
    assert not list(home.root.rglob("int8.json"))


@pytest.mark.slow
def test_a_drive_that_brings_another_commit_does_not_change_the_installed_one(
    store, hub, home, volume
):
    store.run(Setup, drives=[str(volume)])
    old = store.open().id
    store.drives("forget", volume)
    store.run(Remove)
    revision = hub.publish(REPO, store.checkpoint)
    store.run(Setup)
    store.drives("add", volume)
    found = survey(home)
    assert ([h.revision for h in found.holdings], [s.id for s in found.strays]) == (
        [revision],
        [old],
    )
    store.do(Remove(Open(old, "")))
    assert (survey(home).strays, set(store.read())) == ([], {"drive"})


@pytest.mark.slow
def test_a_copied_home_does_not_get_a_deleted_spine_back(store, hub, home, volume, tmp_path):
    store.run(Setup, drives=[str(volume)], spine="int8")
    moved = Store(Home(shutil.copytree(home.root, tmp_path / "moved")), hub, store.checkpoint)
    moved.run(Setup, spine="original")
    assert survey(moved.home).drives[1].is_shared
    store.opener = None
    shutil.rmtree(home.root)
    moved.restart()
    moved.open()
    assert not list(moved.home.root.rglob("int8.json"))


def test_strays_are_not_downloaded_again_from_a_mirror_without_history(store, hub, home):
    store.run(Setup)
    as_released(home)
    (folder_of(home) / "model.json").unlink()
    hub.publish(REPO, store.checkpoint)
    store.restart()
    hub.lacks = {"api"}
    with pytest.raises(DeltafinError, match="may be an earlier commit of test/k3"):
        store.run(Setup)


def test_a_file_that_the_hub_lacks_is_never_dropped(store, hub, home, tmp_path):
    store.run(Setup)
    as_released(home)
    store.restart()
    (template := folder_of(home) / "chat_template.jinja").write_text("The user's own")
    poorer = shutil.copytree(store.checkpoint, tmp_path / "poorer")
    (poorer / "tiktoken.model").unlink()
    hub.publish(REPO, poorer, store.revision)
    assert "lacks its tiktoken.model" in " ".join(store.run(Verify).lines)
    assert unverified(store.open())
    hub.publish(REPO, store.checkpoint, store.revision)
    store.run(Verify)
    assert (unverified(store.open()), template.read_text()) == (None, "The user's own")


def test_a_released_folder_opens_where_nothing_can_be_written(store, hub, home, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Store(home, hub, store.checkpoint, str(store.checkpoint))
    store.open()
    as_released(home)
    store.restart()
    monkeypatch.setattr(files, "open_private", full)
    assert set(store.read()) == {"drive"}


def test_a_new_install_is_another_edition(store):
    editions = set()
    for _ in range(2):
        editions.add(store.open().repo.install.record.edition)
        store.run(Remove)
    assert len(editions) == 2


@pytest.mark.slow
def test_a_running_server_stops_when_its_config_turns_out_wrong(store, hub, home):
    store.run(Setup)
    as_released(home)
    change_epsilon(home)
    store.opener = None
    with serving(REPO, home) as server:
        assert any("are unverified" in text for text in server.notes.warned)
        server.ask(TEXT, prompt="Hi", max_tokens=1)
        assert "is replaced" in run("deltafin", "verify").stdout
        wait_until(lambda: "differed from the hub's" in str(server.health()))
        assert server.post(TEXT, prompt="Ho", max_tokens=1).status_code == 503


def test_units_without_a_record_are_named_kept_and_taken_back(store, hub, home, volume):
    store.run(Setup, drives=[str(volume)])
    as_released(home, volume)
    (folder_of(home) / "model.json").write_bytes(b"")
    store.restart()
    (stray,), before = survey(home).strays, unit_files(volume)
    assert f"deltafin remove {folder_of(home).name}" in stray.problem
    with pytest.raises(DeltafinError, match=r"still has units.*No installed model accounts"):
        store.drives("remove", volume)
    assert unit_files(volume) == before
    hub.publish(REPO, store.checkpoint)  # Only the repo's history tells which commit it was.
    store.run(Setup)
    assert store.plan.bytes_to_fetch == 0
    assert (survey(home).strays, survey(home).holdings[0].revision) == ([], store.revision)


def test_units_without_a_record_are_deleted_by_their_id(store, home):
    store.run(Setup)
    as_released(home)
    (folder_of(home) / "model.json").unlink()
    store.restart()
    store.do(Remove(Open(folder_of(home).name, "")))
    assert (survey(home).strays, unit_files(home.root)) == ([], {})


def test_a_released_home_gains_checksums_offline_which_count_as_unverified(
    store, hub, home, volume
):
    store.run(Setup, drives=[str(volume)])
    as_released(home, volume)
    path, right = change_epsilon(home), (store.checkpoint / "config.json").read_bytes()
    store.restart()
    hub.requests.clear()
    model = store.open()
    assert "config and tokenizer of test/k3 are unverified" in unverified(model)
    assert (len(list(volume.glob(f"*/*/{COPIES}/config.json"))), hub.requests) == (1, [])
    for record in (home.drives, *volume.glob("*/drive.json"), path.with_name("install.json")):
        assert "checksum" in json.loads(record.read_text())

    assert "config.json differed from the hub's, and is replaced." in store.run(Verify).lines
    assert {each.read_bytes() for each in (path, *volume.rglob("config.json"))} == {right}
    assert (unverified(model), model.repo.install.record.mends) == (None, 1)


def test_an_empty_tokenizer_in_a_released_home_is_fetched_again(store, hub, home):
    store.run(Setup)
    as_released(home)
    (path := folder_of(home) / "tiktoken.model").write_bytes(b"")
    store.restart()
    hub.requests.clear()
    store.open()
    assert path.read_bytes() == (store.checkpoint / path.name).read_bytes()
    assert weights_fetched(hub) == []


@pytest.fixture
def imported(store, tmp_path):
    folder = shutil.copytree(store.checkpoint, tmp_path / "files")
    store.import_(folder, REPO)
    return folder


def zero_an_expert(store, folder):
    """Where an import's samples do not look."""
    catalog = store.open().catalog
    file, offset, length = catalog.extents_of(len(catalog) - 5)[0]
    with (folder / catalog.files[file]).open("r+b") as shard:
        shard.seek(offset)
        shard.write(bytes(length))
    store.import_(folder, REPO)


def look_when_idle(store, monkeypatch, is_on_mains=True, unasked_s=1e9):
    monkeypatch.setattr(idle, "VERIFY_AFTER_S", 0.0)
    told, activity = [], partial(MachineActivity, is_on_mains, 1.0, 0.0)
    jobs = idle.IdleJobs(
        *(store.home, store.opener, JobRunner(), lambda action: action(), lambda: unasked_s),
        read_activity=activity,
        void=lambda name, why: told.append(why),
    )
    jobs.note_use(store.request)
    jobs.look()
    wait_until(lambda: not jobs.is_verifying)
    return told


def test_an_import_is_unverified_until_the_idle_daemon_has_hashed_it(store, imported, monkeypatch):
    model = store.open()
    for busy in ({"is_on_mains": False}, {"unasked_s": -1.0}):
        look_when_idle(store, monkeypatch, **busy)
        assert "of imported weights of test/k3 are unverified" in unverified(model)
    assert survey(store.home).holdings[0].bytes_unverified == model.catalog.total_bytes
    assert look_when_idle(store, monkeypatch) == []
    assert unverified(model) is None
    assert survey(store.home).holdings[0].mode == "in place"


def test_the_idle_daemon_finds_a_zeroed_expert_and_refuses_the_model(store, imported, monkeypatch):
    zero_an_expert(store, imported)
    (told,) = look_when_idle(store, monkeypatch)
    assert "differs from the hub's, and could change tokens" in told
    with pytest.raises(DeltafinError, match="--repair"):
        store.open()
    store.run(Verify, repair=True)
    assert set(store.read()) == {"drive"}


def test_an_import_is_unverified_again_when_its_checksums_are_lost(store, home, imported):
    store.run(Verify)
    (folder_of(home) / "checksums").unlink()
    store.restart()
    assert "imported weights" in unverified(store.open())


def test_a_spine_packed_from_an_import_stays_unverified_without_it(store, hub, tiny_granite):
    store = Store(store.home, hub, tiny_granite, "test/granite")
    hub.publish("test/granite", tiny_granite)
    store.import_(tiny_granite, "test/granite")
    store.run(Setup, pack=True)
    store.do(ForgetImport(str(tiny_granite)))
    assert "--refetch" in unverified(store.open())


def partly_imported(home, hub, tmp_path, shards, without):
    whole = make_granite(tmp_path / "whole", shards=shards)
    store = Store(home, hub, whole, "test/granite")
    hub.publish("test/granite", whole)
    folder = shutil.copytree(whole, tmp_path / "part")
    sorted(folder.glob("*.safetensors"))[without].unlink()
    store.import_(folder, "test/granite")
    return store


def test_a_whole_shards_hash_proves_no_unit_that_also_lies_in_another(store, hub, tmp_path):
    store = partly_imported(store.home, hub, tmp_path, shards=5, without=0)
    model = store.open()
    catalog, local = model.catalog, model.source.local()
    is_whole = ~catalog.files_of(~local)
    doubted = local & catalog.in_files(~is_whole)
    assert (doubted & catalog.in_files(is_whole)).any()
    lines = store.run(Verify, refetch=True).lines
    assert f"{doubted.sum()} other units were compared byte for byte: none differed." in lines


def test_the_idle_hashing_shows_its_progress(store, imported):
    job = JobContext(store.home, store.opener, store.request.hub, lambda _: None, lambda _: None)
    verify(job, Verify(store.request, is_unasked=True))
    size = store.open().catalog.total_bytes
    assert job.progress == (hashes.LABEL, size, size)


def test_a_partial_import_is_verified_by_fetching_it_again(store, hub, tmp_path):
    store = partly_imported(store.home, hub, tmp_path, shards=3, without=1)
    store.run(Verify)
    assert "--refetch" in unverified(store.open())
    store.run(Verify, refetch=True)
    assert unverified(store.open()) is None
