"""An answer goes on when connections are cut and daemons are killed, or ends with a clear error."""

import math
import os
import random
import signal
import socket
import threading

import pytest
import zmq

from deltafin.client import DeltafinError, load
from deltafin.daemon.hosting import hosting
from deltafin.daemon.hosting.server import PeerServer
from deltafin.daemon.peers import connection
from deltafin.daemon.peers.connection import PeerConnections
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.protocol.remote import Look
from support.hosts import Host, Relay, bytes_of, opened
from support.running import Notes, slots, wait_until


@pytest.mark.parametrize(
    "rounds", [pytest.param(1, marks=pytest.mark.slow), pytest.param(12, marks=pytest.mark.stress)]
)
def test_no_fault_changes_a_token(home, tiny_k3, tmp_path, rounds):
    rng, notes, faults = random.Random(rounds), Notes(), ["cut", "cut", "host", "own"]
    options = {"draft": "off", "saved_state": "off"}
    with Host(tmp_path / "host") as host, Relay(host.address) as relay:
        with load(tiny_k3, home=host.home.root, **options) as model:
            expected = model.complete([5, 6, 7], max_new=3).finish().output_ids
        host.admit(home, relay.address)
        memory = slots(tiny_k3, 30)  # So that every pass needs the network.
        with load(store=relay.address, memory=memory, observer=notes, **options) as model:
            for _ in range(rounds):
                due, restart = rng.sample(faults, len(faults)), None
                while due or relay.cut_after is not None:
                    reply = model.complete([5, 6, 7], max_new=3)
                    for _ in reply:
                        fault = due.pop() if due and relay.cut_after is None else None
                        if fault == "cut":
                            relay.cut_after = rng.randrange(200_000)
                        elif fault == "own":
                            os.kill(find_daemon(home).pid, signal.SIGKILL)
                        elif fault == "host":
                            host.kill()
                            (restart := threading.Thread(target=host.start)).start()
                    assert reply.output_ids == expected
                    assert reply.stats.bytes["remote"]
                restart.join()
    assert relay.cuts == 2 * rounds
    assert f"The connection to {relay.address} was lost, and is back." in notes.warned
    assert "Traceback" not in home.log.read_text() + host.home.log.read_text()


def test_a_cut_in_the_middle_of_a_unit_changes_no_byte(home, host, tiny_k3, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_S", 0.01)
    rng = random.Random(0)
    with Relay(host.address) as relay:
        host.admit(home, relay.address)
        model, own = opened(home, f"{relay.address}/{host.model}"), opened(home, str(tiny_k3))
        for unit in rng.sample(range(len(model.catalog)), 10):
            relay.cut_after = rng.randrange(model.catalog.sizes[unit])
            assert bytes_of(model, unit) == bytes_of(own, unit)
    assert relay.cuts == 10


def test_one_silent_connection_discredits_the_idle_ones(home, host, monkeypatch):
    monkeypatch.setattr(connection, "RETRY_S", 0.01)
    link, tried = PeerConnections(host.address, host.admit(home)), []
    silent = link.use(lambda outer: [outer, link.use(lambda inner: inner)[0]])[0]

    def talk(peer):
        tried.append(peer)
        if peer in silent:
            raise peer.lost("does not answer")
        return peer.ask(Look(host.model)).name

    assert link.use(talk) == (host.model, True)
    assert len(tried) == 2


def test_a_name_that_is_slow_to_be_found_does_not_hold_up_the_daemon(home, monkeypatch):
    is_found, askers = threading.Event(), []

    def resolve(address):
        askers.append(threading.current_thread())
        if len(askers) == 1 or not is_found.wait(30):
            raise socket.gaierror(socket.EAI_NONAME, "Not known")
        return "tcp://127.0.0.1:0"

    monkeypatch.setattr(hosting, "resolve", resolve)
    listening = hosting.Hosting(Keys(home), zmq.Poller(), lambda new: PeerServer(new, *[None] * 3))
    listening.listen("tcp://studio.local:0", or_later=True)
    for _ in range(3):
        listening.tick(math.inf)
    assert "Cannot listen at tcp://studio.local:0 (Not known)" in listening.report().problem
    is_found.set()
    wait_until(lambda: listening.tick(math.inf) or listening.server)
    listening.close()
    assert [asker is threading.current_thread() for asker in askers] == [True, False]


def test_a_stopped_host_gives_an_error_and_reads_behind_it_wait_no_longer(home, host, monkeypatch):
    for name in ("CONNECT_S", "SILENCE_S", "PATIENCE_S", "RETRY_S"):
        monkeypatch.setattr(connection, name, 0.1)
    keys, tries = host.admit(home), []
    connect = connection.PeerConnection
    monkeypatch.setattr(
        connection, "PeerConnection", lambda *args: tries.append(None) or connect(*args)
    )
    link = PeerConnections(host.address, keys)

    def look():
        return link.use(lambda peer: peer.ask(Look()))[0]

    host.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(2):
            tries.clear()
            with pytest.raises(DeltafinError, match="cannot be reached: check the network"):
                look()
    finally:
        host.process.send_signal(signal.SIGCONT)
    assert len(tries) == 1
    monkeypatch.undo()
    assert look().name == host.model
