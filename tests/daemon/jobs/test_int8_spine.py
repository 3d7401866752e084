"""Building, choosing and healing the int8 spine, with a real daemon."""

import json
import os
import random
import shutil
import signal
import threading
import time

import numpy as np
import pytest

from deltafin.client import DeltafinError, Observer, load
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.control.launch import start_daemon, stop_daemon
from deltafin.daemon.jobs import setup as setup_job
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Remove, Setup, Verify, find_daemon
from deltafin.daemon.protocol.jobs import ChangeDrives, Import
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog import int8
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.drives import volumes
from deltafin.tiers.names.origin import find_origin
from support.int8_reference import rounded_spine, write_rounded
from support.running import Notes, catalog_of, flip_bit, run, run_json, slots, trace, wait_until
from support.stock import stock_greedy
from support.tensors import raw_tensors

REPO = "test/k3"
PROMPT = [5, 80, 113, 7, 42]


def job(message, model, **options):
    settings = load_settings()
    request = message(open_request(settings, find_origin(str(model))), **options)
    return run_job(settings, request, Observer())


def build(model, **options):
    return job(Setup, model, spine="int8", **options)


def stored(home):
    return {path.name: path for path in home.drive.glob("*-int8/*/*.unit")}


def unit_count(folder):
    return len(int8.derive(catalog_of(folder)).of_kind(Kind.MATRIX))


def logits(model, **options):
    with load(model, **options) as loaded:
        return trace(loaded, PROMPT, 3).logits


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_both_back_ends_compute_what_stock_mlx_lm_does_with_the_rounded_weights(
    home, request, tmp_path, fixture
):
    folder = request.getfixturevalue(fixture)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    ids, expected = stock_greedy(write_rounded(folder, tmp_path / "rounded"), PROMPT, 3)
    exact = logits(folder)
    build(folder)
    for backend in ("native", "mlx"):
        with load(folder, backend=backend) as model:
            got = trace(model, PROMPT, 3)
        assert got.ids == ids
        np.testing.assert_allclose(got.logits, expected, atol=1e-3)
    assert np.abs(exact[0] - expected[0]).max() > 5e-3
    np.testing.assert_array_equal(logits(folder, spine="original"), exact)
    lossy = logits(folder)
    stop_daemon(home)
    np.testing.assert_array_equal(logits(folder, memory=slots(folder, 6)), lossy)
    assert before == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.slow
def test_the_commands_build_announce_choose_and_delete_it(home, tiny_granite):
    complete = "deltafin", "complete", "Hi", "--model", tiny_granite, "--max-new", 1
    refusal = run(*complete, "--spine", "int8")
    assert refusal.returncode == 1
    assert f"`deltafin setup {tiny_granite} --spine int8`" in refusal.stderr
    plan = run_json("deltafin", "setup", tiny_granite, "--spine", "int8", "--dry-run")
    assert not stored(home)
    assert "lossy" in run("deltafin", "setup", tiny_granite, "--spine", "int8").stderr
    assert plan["bytes_to_build"] == sum(map(len, rounded_spine(tiny_granite).values()))
    (holding,) = census(home)
    assert list(holding.bytes_on_drives.values()) == [plan["bytes_to_build"]]
    assert run_json("deltafin", "status")["models"][0]["int8"] == "built"
    assert "an int8 copy is built (lossy)" in run("deltafin", "status").stdout
    said = run(*complete).stderr
    assert "lossy" in said and "--spine original" in said
    assert run("deltafin", "setup", tiny_granite, "--spine", "original").returncode == 0
    notes = Notes()
    load(tiny_granite, observer=notes).close()
    assert not stored(home) and "lossy" not in "".join(notes.informed + notes.warned)


def test_a_loaded_model_keeps_its_spine_through_a_build_and_a_new_daemon(home, tiny_granite):
    with load(tiny_granite) as exact:
        before = trace(exact, PROMPT, 3).logits
        build(tiny_granite)
        with load(tiny_granite) as lossy:
            assert lossy.info.id != exact.info.id
            rounded = trace(lossy, PROMPT, 3).logits
            np.testing.assert_array_equal(trace(exact, PROMPT, 3).logits, before)
            os.kill(find_daemon(home).pid, signal.SIGKILL)
            wait_until(lambda: not find_daemon(home))
            np.testing.assert_array_equal(trace(exact, PROMPT, 3).logits, before)
            np.testing.assert_array_equal(trace(lossy, PROMPT, 3).logits, rounded)
    assert not np.array_equal(before, rounded)


def damage(files):
    first, second, third, fourth, fifth = (files[name] for name in sorted(files)[:5])
    flip_bit(first, 9)
    os.truncate(second, 100)
    third.unlink()
    one, other = fourth.read_bytes(), fifth.read_bytes()
    fourth.write_bytes(other)
    fifth.write_bytes(one)


@pytest.mark.slow
def test_damage_is_named_by_verify_and_healed_by_use_or_repair_to_the_same_bytes(
    home, hub, tiny_k3
):
    hub.publish(REPO, tiny_k3)
    build(REPO)
    expected, files = logits(REPO), stored(home)
    contents = {name: path.read_bytes() for name, path in files.items()}
    hub.stop()

    damage(files)
    assert len(job(Verify, REPO).problems) == 5
    stop_daemon(home)
    notes = Notes()
    np.testing.assert_array_equal(logits(REPO, observer=notes), expected)
    assert any("made again" in warning for warning in notes.warned)
    assert contents == {name: path.read_bytes() for name, path in stored(home).items()}

    damage(files)
    assert job(Verify, REPO, repair=True).problems == []
    assert contents == {name: path.read_bytes() for name, path in stored(home).items()}

    stop_daemon(home)
    for path in home.drive.glob("*/L1/L1-M0.unit"):
        path.unlink()
    with pytest.raises(DeltafinError, match="int8 unit L1-M0 cannot be made again"):
        logits(REPO)


@pytest.mark.slow
def test_units_made_from_bytes_spoiled_on_the_way_are_replaced_with_them(home, hub, tiny_k3):
    hub.publish(REPO, tiny_k3)
    build(tiny_k3)
    expected, catalog = logits(tiny_k3), catalog_of(tiny_k3)
    unit = next(unit for unit in catalog.of_kind(Kind.MATRIX) if catalog.layers[unit] == 1)
    (file, offset, _), *_ = catalog.extents_of(unit)
    with hub.spoiling(catalog.files[file], offset + 1):
        build(REPO, mode="stream")
    assert not np.array_equal(logits(REPO), expected)
    job(Setup, REPO, mode="full")
    np.testing.assert_array_equal(logits(REPO), expected)


@pytest.mark.slow
def test_upstreams_files_are_read_in_place_where_they_are_right(home, hub, tiny_k3, tmp_path):
    build(tiny_k3)
    expected = logits(tiny_k3)
    job(Remove, tiny_k3)
    assert not stored(home)
    hub.publish(REPO, tiny_k3)
    root = tmp_path / "upstream"
    tensors = root / "k3-resident-int8" / "tensors"
    tensors.mkdir(parents=True)
    for name, data in rounded_spine(tiny_k3).items():
        (tensors / name).write_bytes(data)
    prefix = "language_model.model.layers"
    flip_bit(tensors / f"{prefix}.1.self_attn.q_proj.weight.i8", 0)
    (tensors / f"{prefix}.2.self_attn.q_proj.weight.sc").unlink()
    (root / "k3-resident" / "tensors").mkdir(parents=True)
    for name, data in raw_tensors(tiny_k3).items():
        if ".experts." not in name:
            (root / "k3-resident" / "tensors" / name).write_bytes(data)
    job(Import, REPO, path=str(root), kind="upstream")
    assert not np.array_equal(logits(REPO), expected)

    lines = build(REPO).lines
    assert any("differ from the rounded original in 1 " in line for line in lines)
    assert sorted(stored(home)) == ["L1-M0.unit", "L2-M0.unit"]
    np.testing.assert_array_equal(logits(REPO), expected)

    stop_daemon(home)
    unplugged = root.rename(tmp_path / "unplugged")
    with load(REPO, memory=slots(tiny_k3, 6)) as model:
        np.testing.assert_array_equal(trace(model, PROMPT, 1).logits, expected[:1])
        unplugged.rename(root)
        np.testing.assert_array_equal(trace(model, PROMPT, 1).logits, expected[:1])
    assert len(stored(home)) == 2

    stop_daemon(home)
    flip_bit(tensors / f"{prefix}.0.self_attn.q_proj.weight.i8", 0)
    before = {path: path.read_bytes() for path in tensors.iterdir()}
    np.testing.assert_array_equal(logits(REPO), expected)
    assert len(stored(home)) == 3
    job(Remove, REPO)
    assert before == {path: path.read_bytes() for path in tensors.iterdir()}


def test_without_room_nothing_is_built_and_the_shortfall_is_exact(home, tiny_granite, monkeypatch):
    home.prepare()
    request = open_request(load_settings(), find_origin(str(tiny_granite)))
    derived = int8.derive(catalog_of(tiny_granite))
    needed = int(volumes.Space().taken(derived.sizes[derived.of_kind(Kind.MATRIX)]).sum())

    def set_up(room):
        monkeypatch.setattr(volumes, "read_space", lambda _: volumes.Space(room + 500, 500))
        work = JobContext(home, Opener(home), request.hub, lambda reply: None, lambda model: None)
        setup_job.set_up(work, Setup(request, spine="int8"))

    with pytest.raises(DeltafinError, match="no room for the int8 spine: free 7 B"):
        set_up(needed - 7)
    assert not stored(home)
    set_up(needed)
    assert len(stored(home)) == unit_count(tiny_granite)


@pytest.mark.slow
def test_a_folders_int8_spine_moves_between_drives_and_goes_when_the_folder_changes(
    home, tiny_granite, tmp_path
):
    folder, drive = shutil.copytree(tiny_granite, tmp_path / "granite"), tmp_path / "drive"
    drive.mkdir()

    def change(action, path):
        run_job(load_settings(), ChangeDrives(action, str(path)), Observer())

    build(folder)
    expected = logits(folder)
    change("add", drive)
    change("remove", home.root)
    assert (len(list(drive.rglob("*.unit"))), stored(home)) == (unit_count(folder), {})

    stop_daemon(home)
    unplugged, notes = drive.rename(tmp_path / "unplugged"), Notes()
    np.testing.assert_array_equal(logits(folder, observer=notes), expected)
    assert "is absent" in "".join(notes.warned)
    assert not stored(home) and not drive.exists()
    unplugged.rename(drive)

    os.utime(folder / "model.safetensors", (1, 1))
    assert not np.array_equal(logits(folder), expected)
    assert not list(drive.rglob("*.unit"))


def test_a_mark_of_a_later_format_is_refused_and_leaves_the_original_usable(home, tiny_granite):
    build(tiny_granite)
    (mark,) = home.models.glob("*/int8.json")
    mark.write_text(json.dumps({"version": 2}))
    for spine in ("int8", "original"):
        with pytest.raises(DeltafinError, match=r"int8\.json has format 2"):
            job(Setup, tiny_granite, spine=spine)
    with pytest.raises(DeltafinError, match=r"int8\.json has format 2"):
        load(tiny_granite)
    load(tiny_granite, spine="original").close()
    assert json.loads(mark.read_text()) == {"version": 2}
    assert len(stored(home)) == unit_count(tiny_granite)


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.stress)])
@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_build_resumes_after_sigkill_and_is_never_used_half_done(home, tiny_k3, kills):
    rng, count, cut_short = random.Random(kills), unit_count(tiny_k3), 0

    def kill(pid, at_files, delay):
        deadline = time.monotonic() + 30
        while len(stored(home)) < at_files and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)

    def inodes():
        return {name: path.stat().st_ino for name, path in stored(home).items()}

    def finish():
        before = inodes()
        build(tiny_k3)
        assert before.items() <= inodes().items()
        assert job(Verify, tiny_k3).problems == []
        assert (len(stored(home)), list(home.drive.rglob("*-int8/*/*.partial"))) == (count, [])

    for _ in range(kills):
        before = inodes()
        address, _ = start_daemon(home, None, on_demand=False)
        moment = min(count, len(before) + rng.randint(1, count // 2)), rng.uniform(0, 0.003)
        killer = threading.Thread(target=kill, args=(address.pid, *moment))
        killer.start()
        try:
            build(tiny_k3)
        except DeltafinError as error:
            assert "daemon" in str(error)
        killer.join()
        wait_until(lambda: not find_daemon(home))
        assert before.items() <= inodes().items()
        if len(stored(home)) < count:
            cut_short += 1
            assert not list(home.models.glob("*/int8.json"))
        else:
            finish()
            stop_daemon(home)
            shutil.rmtree(home.root)
    finish()
    assert cut_short >= kills // 4
