"""Who is let in, what they may ask, and that they cost the host's own clients nothing."""

import contextlib
import shutil
from functools import partial

import msgpack
import psutil
import pytest
import xxhash
import zmq

from deltafin.client import DeltafinError, ExpertStore
from deltafin.client.control.jobs import run_job
from deltafin.client.control.launch import ask_daemon
from deltafin.daemon import protocol
from deltafin.daemon.clients.connection import MOST_REPLIES, ClientConnection
from deltafin.daemon.hosting import server
from deltafin.daemon.peers import source
from deltafin.daemon.peers.connection import Lost, PeerConnection
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.source import BorrowedModel
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.protocol.jobs import ChangeDrives, ForgetImport, Import, Warm
from deltafin.daemon.protocol.remote import FetchFile, FetchUnit, Look, Parcel
from deltafin.daemon.protocol.routes import Flush, Record
from deltafin.daemon.protocol.wire import decode_remote_reply
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.units import Catalog
from support.hosts import Host, opened
from support.running import Notes, flip_bit, slots, wait_until
from support.store import unit_files


def test_an_unknown_key_and_a_wrong_one_are_refused_with_the_remedy(home, host, monkeypatch):
    monkeypatch.setattr(source, "FIRST_PATIENCE_S", 0.01)
    keys, refused = Keys(home), host.report().refused

    def refusal():
        with pytest.raises(DeltafinError) as raised:
            BorrowedModel.ask_for(f"{host.address}/", "auto", keys)
        return str(raised.value)

    assert f"is not known: run `deltafind trust {host.address} KEY`" in refusal()
    keys.trust(host.address, host.keys.public())
    assert f"does not allow this host's key: run `deltafind allow {keys.public()}" in refusal()
    assert host.report().refused == refused + 1
    host.keys.allow(keys.public())
    keys.trust(host.address, keys.public())
    assert "does not have the key that is trusted for it" in refusal()


def test_a_damaged_list_of_keys_lets_nobody_in(home, host):
    keys, path = host.admit(home), host.home.keys / "peers.json"
    good = path.read_bytes()
    path.write_bytes(good[:-9])
    try:
        with pytest.raises(DeltafinError, match="does not allow"):
            PeerConnection(host.address, keys)
        assert "No host is let in" in host.report().problem
    finally:
        path.write_bytes(good)


def test_a_socket_without_curve_gets_no_connection(host):
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as on:
            plain.connect(host.address)
            assert on.poll(30_000)
            assert zmq.utils.monitor.recv_monitor_message(on)["event"] == zmq.EVENT_DISCONNECTED
            plain.disable_monitor()


def test_all_but_reading_is_refused_and_changes_nothing(home, host, tiny_k3, tmp_path):
    def state():
        files = [path for path in host.home.root.rglob("*") if path.parent != host.home.logs]
        report = ask_daemon(host.home)
        facts = report.pid, report.memory_setting, report.jobs, report.listener.address
        return facts, {path: path.stat().st_mtime_ns for path in files if path.is_file()}

    connection = PeerConnection(host.address, host.admit(home))
    loan, opening = connection.ask(Look()).loan, protocol.Open(str(tiny_k3), "")
    local = [
        opening,
        protocol.Status(),
        protocol.Listen(None),
        protocol.Reserve(1, memory=1),
        protocol.Ask(release=[0]),
        protocol.Close(),
        Record([], "sync", str(tmp_path / "trace")),
        Flush(),
        protocol.Setup(opening),
        protocol.Verify(opening, repair=True),
        protocol.Remove(opening),
        Import(opening, str(tiny_k3), "shards"),
        ForgetImport(str(tiny_k3)),
        ChangeDrives("add", str(tmp_path)),
        Warm(opening),
    ]
    refusals = [
        *((request, "can only read installed models") for request in local),
        (Look(str(tiny_k3)), "is not installed"),
        (Look("test/absent"), "is not installed"),
        (FetchFile(loan, "model.json"), "none of the model's files"),
        (FetchFile(loan, "../../keys/secret.json"), "none of the model's files"),
        (FetchUnit(loan, 1 << 40), "has only"),
    ]
    before = state()
    for request, why in refusals:
        with pytest.raises(DeltafinError, match=why):
            connection.ask(request)
    connection._socket.send(msgpack.packb([protocol.VERSION, "9.9", {"type": "look"}]))
    assert f"is release {RELEASE}".encode() in connection._socket.recv()
    assert state() == before
    assert not (tmp_path / "trace").exists()

    offer = connection.ask(Look())
    told = [protocol.encode("", offer)]
    for name in offer.files:
        told.append(bytearray(connection.ask(FetchFile(loan, name)).lengths[0]))
        connection.fill([memoryview(told[-1])])
    for path in (tiny_k3.parent, host.home.root):
        assert not any(bytes(path) in data for data in told)


@pytest.mark.slow
def test_neither_an_absent_unit_nor_a_damaged_one_is_downloaded(home, hub, tiny_k3, tmp_path):
    hub.publish("test/k3", tiny_k3)
    with Host(tmp_path / "host") as host:
        with ExpertStore.connect("test/k3", home=host.home.root) as store:
            layer, catalog = store.layers[0], store._store.catalog
            assert len(list(store.stream(layer, [0, 1]))) == 2
        good, damaged = catalog.expert_ranges[layer][:2]
        host.kill()
        flip_bit(unit_files(host.home.drive)[catalog.key(damaged)], 0)
        host.start()
        keys, asked = host.admit(home), len(hub.requests)
        borrowed = BorrowedModel.ask_for(f"{host.address}/test/k3", "auto", keys)
        (note,) = opened(home, f"{host.address}/test/k3").opened().notes
        assert "an answer fails when it needs one" in note
        connection, loan = PeerConnection(host.address, keys), borrowed.offer.loan
        with pytest.raises(DeltafinError, match="other hosts cause no downloads"):
            connection.ask(FetchUnit(loan, 0))
        with pytest.raises(DeltafinError, match=r"could not read this: see its log there\.$"):
            connection.ask(FetchUnit(loan, damaged))
        assert isinstance(connection.ask(FetchUnit(loan, good)), Parcel)
        assert len(hub.requests) == asked


def test_a_removed_folder_can_no_longer_be_read(home, host, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "removed")
    name, keys = host.install(folder), host.admit(home)
    borrowed = BorrowedModel.ask_for(f"{host.address}/{name}", "auto", keys)
    fetch = partial(borrowed.parcel, request=FetchUnit(borrowed.offer.loan, 0))
    assert fetch(PeerConnection(host.address, keys)).lengths
    wait_until(lambda: not ask_daemon(host.home).clients)
    settings = load_settings(home=host.home.root)
    run_job(settings, protocol.Remove(protocol.Open(str(folder), "")), Notes())
    with pytest.raises(DeltafinError, match="removed is not installed"):
        fetch(PeerConnection(host.address, keys))


@pytest.mark.slow
def test_a_host_that_does_not_read_blocks_nobody_keeps_its_bytes_and_is_cut(
    home, tiny_k3, tmp_path
):
    with Host(tmp_path / "host", slots(tiny_k3, 4)) as host:
        host.install(tiny_k3)
        keys, daemon = host.admit(home), psutil.Process(host.process.pid)
        count = len(Catalog.load(next(host.home.models.glob("*/catalog.npz"))))
        connection = PeerConnection(host.address, keys)
        loan, before = connection.ask(Look()).loan, daemon.memory_info().rss

        asked = received = 0

        def is_stalled():
            """Once the buffers of both ends are full, its requests stay under way."""
            nonlocal asked
            (peer,) = host.report().clients
            assert peer.under_way <= server.CREDIT
            if asked - peer.units_sent > 20:
                return peer.under_way == server.CREDIT and peer.idle_s > 0.3
            with contextlib.suppress(zmq.Again):  # It was cut.
                for unit in range(count - 40, count):
                    request = protocol.encode(RELEASE, FetchUnit(loan, unit))
                    connection._socket.send(request, zmq.NOBLOCK)
            asked += 40
            return False

        def is_cut():
            is_stalled()  # TCP may find a little more room, which has to be filled.
            return "has stopped reading" in host.home.log.read_text()

        wait_until(is_stalled)
        with ExpertStore.connect(tiny_k3, home=host.home.root) as store:
            assert len(list(store.stream(store.layers[0], range(8)))) == 8
        # Those eight went through a cache of four slots, and took none that was still being sent.
        while received < asked:
            connection._wait(30)
            parcel = decode_remote_reply(connection._socket.recv())[1]
            extents = [bytearray(length) for length in parcel.lengths]
            connection.fill(map(memoryview, extents))
            assert xxhash.xxh3_64_intdigest(b"".join(extents)) == parcel.checksum
            received += 1

        host.lose_patience()
        wait_until(is_cut)
        wait_until(lambda: not host.report().clients[0].under_way)

        flooder = PeerConnection(host.address, keys)
        with contextlib.suppress(zmq.Again):
            for unit in range(5000):
                request = protocol.encode(RELEASE, FetchUnit(loan, unit % count))
                flooder._socket.send(request, zmq.NOBLOCK)
        wait_until(lambda: not host.report().clients[0].under_way)
        assert daemon.memory_info().rss - before < 20_000_000
        several = PeerConnection(host.address, keys)
        several._socket.send_multipart([protocol.encode(RELEASE, Look())] * 100)
        wait_until(lambda: several.is_lost)
        with pytest.raises(Lost):
            PeerConnection(host.address, keys).ask(Look("x" * 5000))
        assert isinstance(PeerConnection(host.address, keys).ask(FetchUnit(loan, 0)), Parcel)


def test_a_local_client_that_never_reads_has_a_bounded_outbox_with_the_latest_of_each_kind():
    store = ClientConnection(b"", None, "")
    store.tell(protocol.Done())
    for number in range(1000):
        store.tell(protocol.Plan(number, 0, 0, None, 0, 0, 0))
        store.tell(protocol.Opening(number, 1000))
    assert len(store.outbox) == MOST_REPLIES
    assert store.outbox[0] == protocol.Done()
    assert (store.outbox[-2].cache, store.outbox[-1].done) == (999, 999)
