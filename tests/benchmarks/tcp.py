"""Experts from another host's daemon, beside bare ZeroMQ sockets, all on loopback."""

import argparse
import multiprocessing
import os
import sys
import time
from collections import defaultdict

import zmq

from benchmarks.measuring import alternating, fresh_home, spread
from deltafin.client import ExpertStore
from deltafin.daemon.hosting.server import CREDIT
from deltafin.daemon.peers.sockets import new_context
from deltafin.daemon.protocol.remote import CHUNK
from support.hosts import Host
from support.real_granite import find_granite

LAYERS = 8
DELTAFIND = (sys.executable, "-m", "deltafin.cli.deltafind")


def answer(ports, secret, size, frame):
    """Sends one buffer for each request, without a copy."""
    data, router = memoryview(os.urandom(size)), new_context().socket(zmq.ROUTER)
    router.sndhwm = 0
    if secret:
        router.curve_secretkey, router.curve_server = secret, True
    ports.put(router.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        route, _ = router.recv_multipart()
        for start in range(0, size, frame):
            router.send_multipart([route, data[start : start + frame]], copy=False)


def bare(count: int, size: int, frame: int, connections: int, is_curve: bool) -> float:
    """Bytes a second, with as many buffers under way as a host has credit for."""
    public, secret = zmq.curve_keypair()
    spawning = multiprocessing.get_context("spawn")
    ports = spawning.Queue()
    server = spawning.Process(target=answer, args=(ports, is_curve and secret, size, frame))
    server.start()
    context, poller, port = new_context(), zmq.Poller(), ports.get()
    try:
        dealers = [context.socket(zmq.DEALER) for _ in range(connections)]
        for dealer in dealers:
            if is_curve:
                dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
                dealer.curve_serverkey = public
            dealer.connect(f"tcp://127.0.0.1:{port}")
            poller.register(dealer, zmq.POLLIN)
        started, asked, done, got = time.perf_counter(), CREDIT, 0, defaultdict(int)
        for number in range(CREDIT):
            dealers[number % connections].send(b"")
        while done < count:
            for dealer, _ in poller.poll():
                got[dealer] += len(dealer.recv(copy=False))
                if got[dealer] == size:
                    got[dealer], done = 0, done + 1
                    if asked < count:
                        asked += 1
                        dealer.send(b"")
        return count * size / (time.perf_counter() - started)
    finally:
        server.kill()
        context.destroy(linger=0)


def through(store: ExpertStore) -> float:
    """Bytes a second of experts that are in the other daemon's memory, and not in this one's."""
    delivered, experts = store._store.delivered, range(store.experts_per_layer)
    before, started = delivered["remote"], time.perf_counter()
    for layer in store.layers[:LAYERS]:
        for _ in store.stream(layer, experts):
            pass
    return (delivered["remote"] - before) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, granite = parser.parse_args().rounds, find_granite(download=True)
    # Plain, so that the bytes that are counted are those on the wire.
    os.environ.update(DELTAFIN_PREFETCH="off", DELTAFIN_PACK="off")
    with fresh_home() as home, Host(home.root / "host", 1_200_000_000, DELTAFIND) as host:
        host.install(granite)
        host.admit(home)
        with ExpertStore.connect(store=host.address, memory="150MB") as store:
            through(store)
            count, size = LAYERS * store.experts_per_layer, store._store.sizes[-1]
            ways = {
                "Deltafin": lambda: through(store),
                "Bare CURVE, the same frames and connections": lambda: bare(
                    count, size, CHUNK, CREDIT, True
                ),
                "Bare CURVE, one socket, whole experts": lambda: bare(count, size, size, 1, True),
                "Bare, no encryption, one socket": lambda: bare(count, size, size, 1, False),
            }
            speeds = {name: [] for name in ways}
            for name in alternating(ways, rounds):
                speeds[name].append(ways[name]())
    print(f"{count} experts of {size / 1e6:.2f} MB, {rounds} rounds, libzmq {zmq.zmq_version()}\n")
    print("| Way | MB/s | Deltafin's share of it |\n|---|---|---|")
    for name, values in speeds.items():
        ratios = [ours / theirs for ours, theirs in zip(speeds["Deltafin"], values, strict=True)]
        print(f"| {name} | {spread([value / 1e6 for value in values], 0)} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
