"""Checkpoints, hub snapshots and upstream's folders, read in place."""

import hashlib
import os
import shutil

import pytest

from deltafin.client import DeltafinError
from deltafin.daemon.protocol import Open, Remove, Setup, Verify
from deltafin.daemon.protocol.jobs import ForgetImport
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.installed.install import Install
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from deltafin.tiers.sources import imported
from support.checkpoints import make_k3
from support.running import catalog_of, flip_bit, run, run_json
from support.stock import stock_greedy
from support.store import REPO, contents, unit_files
from support.upstream import write_upstream

K3 = ALIASES["kimi-k3"]


@pytest.fixture
def k3(store, hub, tiny_k3):
    """The tiny checkpoint under the real one's name."""
    hub.publish(K3, tiny_k3, REVISIONS[K3])
    store.request = Open(K3, hub.url)
    return store


def snapshot(checkpoint, cache, revision):
    repo = cache / f"models--{REPO.replace('/', '--')}"
    folder = repo / "snapshots" / revision
    folder.mkdir(parents=True)
    (repo / "blobs").mkdir()
    for path in checkpoint.iterdir():
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copy(path, repo / "blobs" / blob)
        (folder / path.name).symlink_to(f"../../blobs/{blob}")
    return folder


def test_a_whole_snapshot_needs_no_network_and_outlives_remove(store, hub, tiny_k3, volume):
    folder = snapshot(tiny_k3, volume, store.revision)
    before = contents(volume)
    hub.stop()
    assert store.import_(folder.parents[1]).model == REPO
    assert (set(store.read()), unit_files(store.home.root)) == ({"drive"}, {})
    (holding,) = census(store.home)
    assert (holding.bytes_in_place, holding.revision) == (holding.bytes_total, store.revision)
    store.run(Remove)
    assert (contents(volume), census(store.home)) == (before, [])


def test_a_partial_folder_is_completed_from_the_remote_without_a_second_copy(k3, tiny_k3, volume):
    folder = shutil.copytree(tiny_k3, volume / "Kimi K3")
    files = catalog_of(tiny_k3).files
    (folder / files[1]).unlink()
    os.truncate(folder / files[2], (folder / files[2]).stat().st_size - 1)
    before, done = contents(folder), k3.import_(folder)
    assert done.model == K3 and f"{files[2]} in {folder} is truncated" in " ".join(done.lines)
    assert f"{len(files)} of {len(files)} shards have" in k3.run(Setup).lines[-1]
    assert {key.split("-")[0] for key in unit_files(k3.home.drive)} == {"L1", "L2"}
    assert (set(k3.read()), contents(folder)) == ({"drive"}, before)


def test_a_fine_tune_with_the_same_headers_is_never_mixed_with_the_repo(k3, volume):
    folder = make_k3(volume / "tuned", seed=1)
    with pytest.raises(DeltafinError, match=r"is not kimi-k3: .* differs from the hub"):
        k3.import_(folder, "kimi-k3")
    assert census(k3.home) == []
    assert k3.import_(folder).model == str(folder)
    (folder / catalog_of(folder).files[1]).unlink()
    with pytest.raises(DeltafinError, match="name its repo with --model"):
        k3.import_(folder)


def test_another_revision_is_not_joined_without_the_hub(store, hub, tiny_k3, volume):
    store.run(Setup, "stream")
    hub.stop()
    with pytest.raises(DeltafinError, match="cannot be downloaded"):
        store.import_(snapshot(tiny_k3, volume, "f" * 40))


def test_verify_finds_damage_done_before_an_import_and_repairs_it_elsewhere(k3, tiny_k3, volume):
    folder, catalog = shutil.copytree(tiny_k3, volume / "model"), catalog_of(tiny_k3)
    file, offset, _ = catalog.extents_of(catalog.expert_ranges[2][5])[0]
    flip_bit(folder / catalog.files[file], offset + 1)
    before = contents(folder)
    assert "differs" not in " ".join(k3.import_(folder).lines)
    assert k3.run(Verify).problems == [f"{catalog.files[file]} differs from the hub's SHA-256."]
    k3.restart()
    with pytest.raises(DeltafinError, match="could change tokens"):
        k3.open()
    assert k3.run(Verify, repair=True).problems == []
    assert (set(unit_files(k3.home.drive)), contents(folder)) == ({"L2-E5"}, before)
    assert set(k3.read()) == {"drive"}
    # Without the repaired copy, the imported one is still known to be wrong.
    unit_files(k3.home.drive)["L2-E5"].unlink()
    k3.restart()
    assert k3.read()["remote"] == 1


def mixed(layer, expert):
    return ("bin", "npz", "bin", None)[expert % 4]


def test_upstreams_folder_is_read_offline_and_changed_only_by_convert(k3, hub, tiny_k3, volume):
    root = write_upstream(tiny_k3, volume / "deltafin", lambda _, e: ("bin", "npz")[e % 2])
    for litter in (".DS_Store", "._L1-E0.bin", "L1-E9999.bin", "L01-E1.bin", "L1-E1.bin.tmp"):
        (root / "k3-experts" / litter).write_bytes(b"litter")
    before = contents(root)
    hub.stop()
    said = " ".join(k3.import_(root).lines)
    assert "A_log" in said and "legacy .npz files" in said
    assert (set(k3.read()), contents(root)) == ({"drive"}, before)

    model = k3.open()
    flip_bit(root / "k3-experts/L1-E1.npz", 300)
    assert "L1-E1.npz stays" in " ".join(k3.import_(root, convert=True).lines)
    assert [path.name for path in root.rglob("*.npz")] == ["L1-E1.npz"]
    raw = write_upstream(tiny_k3, volume / "raw") / "k3-experts"
    for path in raw.glob("*E[!1]*.bin"):
        assert (root / "k3-experts" / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(DeltafinError, match=r"L1-E1.npz: it is damaged.*Unit L1-E1 is not on"):
        k3.read(model=model)


def test_imported_files_that_are_swapped_or_rot_are_served_from_the_remote(k3, tiny_k3, volume):
    experts = write_upstream(tiny_k3, volume / "deltafin", mixed) / "k3-experts"
    k3.import_(experts.parent)
    assert "are unverified" in k3.run(Verify).lines[-1]
    shutil.copy(experts / "L1-E0.bin", experts / "L1-E2.bin")
    flip_bit(experts / "L2-E0.bin", 5)
    os.truncate(experts / "L2-E2.bin", 5)
    assert k3.read()["remote"] == 3 + len(k3.open().catalog.expert_ranges) * 2
    assert "L2-E0 in" in " ".join(k3.warnings)


def test_refetch_finds_old_damage_where_no_hash_covers_it(k3, tiny_k3, volume):
    root = write_upstream(tiny_k3, volume / "deltafin", mixed)
    flip_bit(root / "k3-experts/L3-E4.bin", 3000)
    k3.import_(root)
    assert "unit L3-E4 was replaced" in k3.run(Verify, repair=True, refetch=True).lines[-1]
    assert set(unit_files(k3.home.drive)) == {"L3-E4"}
    # The same bytes again are no reason to give up saved state.
    flip_bit(unit_files(k3.home.drive)["L3-E4"], 5000)
    assert k3.read()["remote"]
    assert Install(k3.open().folder).record.mends == 1


def test_an_absent_import_is_named_and_not_fetched_again_by_setup(k3, tiny_k3, volume):
    folder = shutil.copytree(tiny_k3, volume / "model")
    k3.import_(folder)
    model, moved = k3.open(), folder.rename(volume / "moved")
    assert k3.read([0], model) == {"remote": 1} and "is absent" in k3.warnings[0]
    with pytest.raises(DeltafinError, match="is absent"):
        k3.run(Setup)
    k3.import_(moved)
    k3.run(Setup)
    assert k3.plan.bytes_to_fetch == 0


@pytest.mark.slow
def test_the_import_command_makes_upstreams_folder_the_default_model(k3, tiny_k3, volume):
    root = write_upstream(tiny_k3, volume / "deltafin", mixed)
    assert "set DELTAFIN_ROOT" in run("deltafin", "import").stderr
    assert "is neither a checkpoint" in run("deltafin", "import", volume).stderr
    result = run("deltafin", "import", env=os.environ | {"DELTAFIN_ROOT": str(root)})
    assert "kimi-k3 is ready" in result.stderr and "warning" not in result.stderr
    chat = run_json("deltafin", "complete", "Hello", "--max-new", 4)
    assert chat["output_ids"] == stock_greedy(tiny_k3, chat["prompt_ids"], 4)[0]


@pytest.mark.parametrize("kind", ["shards", "upstream"])
def test_other_weights_that_replace_an_import_are_not_read(k3, tiny_k3, volume, kind):
    write = shutil.copytree if kind == "shards" else write_upstream
    folder = write(tiny_k3, volume / "model")
    k3.import_(folder)
    model, tuned = k3.open(), write(make_k3(volume / "tuned", seed=1), volume / "other")
    shutil.copytree(tuned, folder, dirs_exist_ok=True)
    assert set(k3.read(model=model)) == {"remote"}
    assert "changed since" in k3.warnings[0]


def test_a_fine_tune_of_one_matrix_is_told_from_the_repo(k3, tiny_k3, volume):
    folder, catalog = shutil.copytree(tiny_k3, volume / "model"), catalog_of(tiny_k3)
    for unit in catalog.of_kind(Kind.MATRIX):
        for piece in catalog.pieces_of(unit):
            if piece.tensor.name.endswith("layers.1.self_attn.v_proj.weight"):
                file, offset, _ = catalog.extents_of(unit)[piece.extent]
                with (folder / catalog.files[file]).open("r+b") as shard:
                    shard.seek(offset + piece.offset)
                    shard.write(bytes(2 * piece.rows * piece.tensor.shape[1]))
    assert k3.import_(folder).model == str(folder)


def test_convert_changes_only_the_folder_that_it_names(k3, tiny_k3, volume):
    first, second = (write_upstream(tiny_k3, volume / name, mixed) for name in "ab")
    k3.import_(first)
    before = contents(first)
    k3.import_(second, convert=True)
    assert (contents(first), list(second.rglob("*.npz"))) == (before, [])


def test_an_import_that_returns_is_read_again_and_one_that_is_gone_can_be_given_up(
    k3, tiny_k3, volume, monkeypatch
):
    monkeypatch.setattr(imported, "RETRY_S", 0)
    folder = shutil.copytree(tiny_k3, volume / "model")
    k3.import_(folder)
    away = folder.rename(volume / "away")
    k3.restart()
    model = k3.open()
    away.rename(folder)
    assert set(k3.read(model=model)) == {"drive"}
    shutil.rmtree(folder)
    assert "--forget" in k3.run(Verify).problems[0]
    k3.do(ForgetImport(str(folder)))
    k3.run(Setup)
    assert set(k3.read()) == {"drive"}


def test_deleting_a_wrong_imported_shard_leads_out_of_the_refusal(k3, tiny_k3, volume):
    folder, catalog = shutil.copytree(tiny_k3, volume / "model"), catalog_of(tiny_k3)
    file, offset, _ = catalog.extents_of(catalog.expert_ranges[2][5])[0]
    flip_bit(folder / catalog.files[file], offset + 1)
    k3.import_(folder)
    assert k3.run(Verify).problems
    (folder / catalog.files[file]).unlink()
    k3.restart()
    assert "is gone or has changed" in k3.run(Verify, repair=True).problems[0]
    k3.import_(folder)
    assert k3.run(Verify, repair=True).problems == []
    k3.read()
