"""Saved states are keyed by the count of mends, so it must rise whenever a unit's bytes change."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from deltafin.daemon.jobs import forms as forms_job
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.verify import verify
from deltafin.daemon.protocol import Setup, Verify
from deltafin.tiers.catalog import int8
from deltafin.tiers.installed.install import Install
from support.running import catalog_of, flip_bit
from support.store import Store, unit_files


@pytest.fixture(params=["repo", "folder"])
def either(request, store, hub):
    is_repo = request.param == "repo"
    return store if is_repo else Store(store.home, hub, store.checkpoint, str(store.checkpoint))


def repair(store):
    """No progress may be told between a mend and the dropping of the old bytes from memory."""
    folder, dropped = store.open().folder, []
    before = Install(folder).record.mends

    def tell(reply):
        assert dropped or Install(folder).record.mends == before

    job = JobContext(store.home, store.opener, store.request.hub, tell, dropped.append)
    assert not verify(job, Verify(store.request, repair=True)).problems


def mend(store, way):
    if way == "verify":
        repair(store)
        return
    model = store.opener.open(replace(store.request, spine="int8"), lambda *_: None, "use")
    slot = memoryview(mmap.mmap(-1, model.slot_size))
    for unit in model.source.converted:
        model.source.load(unit, slot, store.request.hub)


@pytest.mark.parametrize("way", ["verify", "use"])
def test_an_int8_unit_counts_as_mended_only_if_it_gets_other_bytes(either, monkeypatch, way):
    quantize = int8.quantize
    monkeypatch.setattr(forms_job, "MOST_WORKERS", 1)  # Another might tell in between.

    def miscount(name, rows, codes, scales):
        quantize(name, rows, codes, scales)
        codes[0, 0] ^= ".layers.1." in name

    with monkeypatch.context() as patch:
        patch.setattr(int8, "quantize", miscount)
        either.run(Setup, spine="int8")
    folder, counts = either.open().folder, []
    for _ in range(2):  # The second time, the unit is made again as it was.
        flip_bit(next(either.home.drive.glob("*-int8/L1/L1-M0.unit")), 9)
        mend(either, way)
        counts.append(Install(folder).record.mends)
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_damaged_too", [False, True])
def test_a_unit_that_was_spoiled_on_the_way_leaves_memory_as_it_is_mended(
    store, hub, is_damaged_too
):
    catalog = catalog_of(store.checkpoint)
    model, unit = store.open(), len(catalog) - 1
    (file, offset, _), *_ = catalog.extents_of(unit)
    with hub.spoiling(catalog.files[file], offset):
        model.source.load(unit, memoryview(mmap.mmap(-1, model.slot_size)), store.request.hub)
    store.read(range(unit))
    if is_damaged_too:
        flip_bit(unit_files(store.home.drive)[catalog.key(unit)], 9)
    repair(store)
    assert Install(model.folder).record.mends == 1
    assert store.read([unit]) == {"drive": 1}


def test_workers_that_mend_and_hash_at_once_lose_none_of_each_others_news(tmp_path):
    install, shards = Install(tmp_path), [f"{number:02}" for number in range(12)]
    with ThreadPoolExecutor(6) as workers:
        list(workers.map(lambda shard: install.note_hash(shard, shard != "11"), shards))
        list(workers.map(lambda shard: install.note_mend([shard]), shards[1:]))
    record = Install(tmp_path).record
    assert (record.checked, record.wrong, record.mends) == (("00",), ("11",), 11)
