"""Which reads the native threads make, and what becomes of those that fail or hang there."""

import contextlib
import mmap
import os
import shutil
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from deltafin.daemon.cache.reads import Reads
from deltafin.daemon.cache.records import CacheEntry, Slot
from deltafin.daemon.protocol import Open, Setup
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.sources.source import Loaded
from support.running import flip_bit, wait_until
from support.store import REPO, Store, unit_files


@pytest.fixture
def store(home, hub, tiny_k3, tmp_path):
    hub.publish(REPO, tiny_k3)
    return Store(home, hub, shutil.copytree(tiny_k3, tmp_path / "weights"))


class Reader:
    def __init__(self, store, model):
        self.model, self._hub, self.outcomes = model, store.request.hub, {}
        self.packed = model.source.packed()
        with Path(os.devnull).open("w") as bell:
            self.reads = Reads(model.source, bell.fileno(), lambda: None)

    def start(self, units):
        for unit in units:
            slot = memoryview(mmap.mmap(-1, self.model.slot_size))
            entry = CacheEntry(int(unit), Slot(0, 0, len(slot)))
            self.reads.start(entry, slot, self._hub, 0, bool(self.packed[unit]))
        self.reads.begin()

    def collect(self):
        self.outcomes |= {each.entry.unit: (each.slot, how) for each, how in self.reads.finished()}
        return not self.reads.all

    def read(self, units):
        """Each unit's outcome, once its bytes are seen to be those that `load` gives."""
        self.outcomes.clear()
        self.start(units)
        wait_until(self.collect)
        for unit, (slot, how) in self.outcomes.items():
            other = memoryview(mmap.mmap(-1, len(slot)))
            starts = self.model.source.load(unit, other, self._hub).starts
            found = getattr(how, "starts", how)
            if self.packed[unit]:
                found = self.model.source.packing.unpack(unit, memoryview(bytes(slot)), slot)
            pairs = zip(found, starts, strict=True)
            for (at, to), extent in zip(pairs, self.model.catalog.extents_of(unit), strict=True):
                assert slot[at:][: extent.length] == other[to:][: extent.length]
        return [how for _, how in self.outcomes.values()]


def installed(store):
    store.run(Setup)


def imported(store):
    store.import_(store.checkpoint, REPO)


def with_int8(store):
    store.run(Setup, spine="int8")
    store.request = Open(REPO, store.request.endpoint, spine="int8")


def in_place(store):
    store.request = Open(str(store.checkpoint), store.request.endpoint)


@pytest.mark.parametrize("prepare", [installed, imported, with_int8, in_place])
def test_every_local_unit_is_read_natively(store, prepare):
    prepare(store)
    reader = Reader(store, model := store.open())
    assert [type(how) for how in reader.read(range(len(model.catalog)))] == [list] * len(
        model.catalog
    )
    assert all(not drive.throughput.queued for drive in store.opener.drives.all)


@pytest.mark.parametrize("offset", [0, -1], ids=["payload", "trailer"])
def test_a_damaged_unit_file_is_set_aside_and_fetched_again(store, offset, caplog):
    installed(store)
    reader = Reader(store, model := store.open())
    path = unit_files(store.home.drive)[model.catalog.key(last := len(model.catalog) - 1)]
    flip_bit(path, offset % path.stat().st_size)
    (loaded,) = reader.read([last])
    assert loaded.tier == "remote" and "is set aside" in loaded.warning
    assert "is made again" in caplog.text


def test_a_folders_unit_that_differs_from_its_first_read_is_refused(store):
    in_place(store)
    reader = Reader(store, model := store.open())
    reader.read([0])
    file, offset, _ = model.catalog.extents_of(0)[0]
    flip_bit(store.checkpoint / model.catalog.files[file], offset)
    reader.start([0])
    wait_until(reader.collect)
    assert "differs from when it was first read" in reader.outcomes[0][1]


def test_without_the_native_readers_pythons_threads_read(store, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "deltafin.tiers.system._readers", None)
    in_place(store)
    assert [type(how) for how in Reader(store, store.open()).read(range(3))] == [Loaded] * 3
    assert "native readers are missing" in caplog.text


def test_a_drive_that_hangs_holds_a_slot_for_each_reader_and_no_more(store):
    imported(store)
    reader = Reader(store, model := store.open())
    units, (folder,) = model.catalog.of_kind(Kind.EXPERT).tolist(), model.source.imports
    shards = list(store.checkpoint.glob("*.safetensors"))
    for shard in shards:
        shard.unlink()
        os.mkfifo(shard)
    reader.start(units)
    readings = list(reader.reads.all.values())
    wait_until(lambda: all(reader.reads._native.is_running(r.read) for r in readings[:READERS]))
    reader.reads.watch(folder.guard.patience_s / 2)
    assert not reader.collect() and not reader.outcomes and not folder.guard.is_hung
    reader.reads.watch(folder.guard.patience_s)
    wait_until(reader.collect)
    held = [how for _, how in reader.outcomes.values() if isinstance(how, Future)]
    fetched = [how for _, how in reader.outcomes.values() if isinstance(how, Loaded)]
    assert (len(held), len(fetched)) == (READERS, len(units) - READERS)
    assert folder.guard.is_hung and not any(each.done() for each in held)
    with contextlib.ExitStack() as writers:
        for shard in shards:  # They stay open, since a reader that is refused O_DIRECT opens again.
            writers.callback(os.close, os.open(shard, os.O_RDWR))
        wait_until(lambda: reader.collect() and all(each.done() for each in held))
    assert not folder.guard.is_hung and not reader.reads.direct_count
