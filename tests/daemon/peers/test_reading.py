"""A model on another host gives the same bytes and tokens, and what arrives is checked."""

import contextlib
import json
import shutil
import threading

import msgpack
import pytest
import typer
import xxhash

from deltafin.cli.actions.batch import run_batch
from deltafin.client import DeltafinError, ExpertStore, load
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.control.launch import ask_daemon
from deltafin.client.store.client import StoreClient
from deltafin.daemon.hosting.offers import choose
from deltafin.daemon.peers import connection, source
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.listener import Listener
from deltafin.daemon.protocol import Setup, Verify
from deltafin.daemon.protocol.remote import FetchUnit, Look, Offer, Parcel
from deltafin.daemon.protocol.wire import decode_remote_request
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.home import Home
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.names.addresses import plain_name
from support.hosts import Host, Relay, bytes_of, opened
from support.internals import engine_of
from support.running import Notes, catalog_of, run_json, slots
from support.tensors import as_bytes, k3_expert, raw_tensors


@pytest.mark.shared
@pytest.mark.slow
def test_the_tiny_k3_gives_the_reference_ids_within_its_memory(home, shared, tmp_path):
    folder = shared / "k3/tiny"
    cases = json.loads((shared / "k3/tiny-golden.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == "five")
    with Host(tmp_path / "host", slots(folder, 60)) as host:
        host.install(folder)
        host.admit(home)
        catalog = catalog_of(folder)
        spine = Packing(catalog).rooms_if(True) @ catalog.is_of(Kind.MATRIX)
        memory = int(spine) + slots(folder, 60)
        with load(store=host.address, memory=memory) as model:
            reply = model.complete(case["prompt"], max_new=24).finish()
            assert reply.output_ids == case["greedy_ids"]
            assert reply.stats.bytes["remote"] > 0 == reply.stats.bytes["drive"]
            assert ask_daemon(home).memory_used <= memory
            # The spine came once, and stays.
            store = engine_of(model).store
            before = store.delivered["remote"]
            for _ in store.arrivals(store.catalog.of_kind(Kind.MATRIX).tolist()):
                assert store.delivered["remote"] == before
            assert store.delivered["remote"] > store.catalog.total_bytes  # Experts came again.


@pytest.mark.shared
@pytest.mark.granite
@pytest.mark.slow
def test_granite_gives_the_reference_ids(home, shared, granite_files, tmp_path):
    cases = json.loads((shared / "granite/golden.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == "capital")
    with Host(tmp_path / "host", 200_000_000) as host:
        host.install(granite_files)
        host.admit(home)
        options = "--store", host.address, "--memory", "2GB", "--max-new", case["max_new"]
        result = run_json("deltafin", "complete", case["prompt"], *options)
    assert result["output_ids"] == case["output_ids"]
    assert result["stats"]["bytes"]["remote"] > 1e9


def test_experts_are_the_checkpoints_and_nothing_travels_in_the_clear(home, host, tiny_k3):
    tensors = raw_tensors(tiny_k3)
    with Relay(host.address) as relay:
        host.admit(home, relay.address)
        relay.is_watched = True
        with ExpertStore.connect(host.model, store=relay.address) as store:
            layer = store.layers[0]
            got = {number: as_bytes(views) for number, views in store.stream(layer, range(8))}
            folder = store._store.folder
    assert got == {number: k3_expert(tensors, layer, number) for number in range(8)}
    assert len(relay.seen) > sum(len(data) for expert in got.values() for data in expert.values())
    # The name is short enough to turn up in ciphertext by chance, so it has its field's with it.
    name = msgpack.packb({"model": host.model})[1:]
    for clear in (name, b"model_type", max(got[0].values(), key=len)[:32]):
        assert clear not in relay.seen
    assert folder.parent == home.models
    assert (folder / "config.json").read_bytes() == (tiny_k3 / "config.json").read_bytes()

    settings = load_settings(store=host.address)
    with pytest.raises(DeltafinError, match="is on another host"):
        run_job(settings, Verify(open_request(settings, settings.origin())), Notes())


@pytest.mark.slow
def test_the_int8_spine_is_lent_and_a_changed_model_is_not_mixed_in(home, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "small")
    with Host(tmp_path / "host") as host:
        name = f"{host.address}/{host.install(folder)}"
        host.admit(home)
        with pytest.raises(DeltafinError, match="has no int8 spine"):
            opened(home, name, "int8")
        settings = load_settings(home=host.home.root, model=folder)
        run_job(settings, Setup(open_request(settings, settings.origin()), spine="int8"), Notes())
        int8, original = opened(home, name, "auto"), opened(home, name)
        assert (int8.opened().spine, original.opened().spine) == ("int8", "original")
        unit = int(int8.catalog.of_kind(Kind.MATRIX)[0])
        with contextlib.closing(StoreClient(settings, settings.origin(), Notes())) as there:
            there.reserve(1)
            tensors = there.tensors(*there.take([unit])).values()
            assert b"".join(bytes_of(int8, unit)) == b"".join(map(bytes, tensors))

        (original.folder / "config.json").write_text("damaged")
        assert json.loads((opened(home, name).folder / "config.json").read_text())

        host.kill()
        next(folder.glob("*.safetensors")).touch()
        host.start()
        host.install(folder)
        with pytest.raises(DeltafinError, match="small has changed on"):
            bytes_of(original, unit)
        assert list(home.models.iterdir()) == [original.folder]
        assert [opened(home, name).folder] == list(home.models.iterdir()) != [original.folder]


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("name", "does not answer what was asked"),
        ("file", "sends damaged bytes"),
        ("length", "sends damaged bytes"),
        ("checksum", "sends damaged bytes"),
        ("silence", "does not answer"),
    ],
)
def test_wrong_answers_are_not_believed(home, host, tmp_path, monkeypatch, fault, why):
    monkeypatch.setattr(source, "FIRST_PATIENCE_S", 0.01)
    monkeypatch.setattr(connection, "PATIENCE_S", 0.01)
    monkeypatch.setattr(connection, "RETRY_S", 0.01)
    monkeypatch.setattr(connection, "SILENCE_S", 0.1 if fault == "silence" else 30)
    described = next(host.home.models.glob("*/catalog.npz")).parent
    files = {name: (described / name).read_bytes() for name in ("catalog.npz", "config.json")}
    files |= {"../stray": b"?"} if fault == "name" else {}
    keys, is_over = Keys(Home(tmp_path / "faulty")), threading.Event()
    keys.allow(Keys(home).public())
    listener = Listener("tcp://127.0.0.1:0", keys)
    Keys(home).trust(listener.address, keys.public())
    lengths = [extent.length for extent in Catalog.load(described / "catalog.npz").extents_of(0)]

    def answer(caller, request):
        if isinstance(request, Look):
            sums = {name: xxhash.xxh3_64_intdigest(data) for name, data in files.items()}
            listener.send(caller, Offer("k3", "1", "original", sums))
        elif not isinstance(request, FetchUnit):
            data = files[request.name][:: -1 if fault == "file" else 1]
            listener.send(caller, Parcel([len(data)], 0), [memoryview(data)])
        elif fault != "silence":
            parts = [bytes(length + 8 * (fault == "length")) for length in lengths]
            checksum = xxhash.xxh3_64_intdigest(bytes(sum(lengths))) + (fault == "checksum")
            listener.send(caller, Parcel(lengths, checksum), map(memoryview, parts))

    def serve():
        while not is_over.is_set():
            if listener.socket.poll(10) and (message := listener.receive()):
                answer(message[0], decode_remote_request(message[1])[1])
        listener.close()

    threading.Thread(target=serve, daemon=True).start()
    try:
        with pytest.raises(DeltafinError, match=why):
            bytes_of(opened(home, f"{listener.address}/k3"), 0)
    finally:
        is_over.set()
    assert not list(home.root.rglob("stray"))


def test_a_host_picks_the_named_model_then_its_default_then_its_only_one():
    repo, here, there = (
        Manifest(1, name, "", revision)
        for name, revision in (("a/b", "1"), ("/here/k3", None), ("/there/k3", None))
    )
    assert choose([repo, here], "k3", "a/b") is here
    assert choose([repo, here, there], "", "/there/k3") is there
    assert choose([here], "", None) is here
    with pytest.raises(DeltafinError, match=r"granite is not installed.*one of a/b, k3"):
        choose([repo, here], "", None)
    with pytest.raises(DeltafinError, match="Several folders are called k3"):
        choose([here, there], "k3", None)


def test_the_default_is_found_again_by_the_name_that_it_was_offered_under():
    repo = Manifest(1, "a/b", "", "1")
    names = "/here/k3", "/there/k3", "/hub/models--a--b/snapshots/1"
    installed = [repo, *(Manifest(1, name, "") for name in names)]
    for default in installed:
        assert choose(installed, plain_name(default.name), default.name) is default


def test_a_folder_with_an_aliass_name_answers_to_it(home, host, tiny_k3, tmp_path):
    folder = shutil.copytree(tiny_k3, tmp_path / "Kimi-K3")
    host.admit(home)
    name = load_settings(store=host.address, model=host.install(folder)).origin().name
    try:
        assert opened(home, name).manifest.name == f"{host.address}/Kimi-K3"
    finally:
        shutil.rmtree(folder)


def test_a_batch_records_which_model_the_other_host_chose(home, host, tmp_path):
    host.admit(home)
    requests, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text('{"prompt": null}')
    with pytest.raises(typer.Exit):
        run_batch(requests, target, 1, {}, {"store": host.address}, as_json=False)
    assert json.loads(target.read_text())["model"] == f"{host.address}/{host.model}"
