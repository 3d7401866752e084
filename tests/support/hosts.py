"""Hosts on loopback: a home with a listening daemon, and a relay that stands for the network."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from deltafin.client import ExpertStore
from deltafin.client.control.launch import ask_daemon
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.protocol import Open, find_daemon
from deltafin.tiers.home import Home
from deltafin.tiers.names.origin import Hub
from support.running import wait_until

PROGRAM = (sys.executable, "-m", "support.host_daemon")


class Host:
    """A real daemon in a home of its own."""

    def __init__(self, root: Path, memory: int = 50_000_000, program=PROGRAM):
        self.home, self.address = Home(root), "tcp://127.0.0.1:0"
        self.keys, self._memory, self._program = Keys(self.home), memory, program
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def start(self):
        """Again at the same port, if it ran before."""
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"DELTAFIN_HOME": str(self.home.root), "PYTHONPATH": paths}
        options = "--quiet", "--memory", str(self._memory), "--listen", self.address
        self.process = subprocess.Popen([*self._program, "start", *options], env=environment)

        def is_up():
            assert self.process.poll() is None, "The daemon has ended."
            return (address := find_daemon(self.home)) and address.pid == self.process.pid

        wait_until(is_up)
        self.address = self.report().address

    def kill(self):
        self.process.kill()
        self.process.wait()

    def lose_patience(self):
        """From now on it soon cuts a connection that has stalled."""
        self.process.send_signal(signal.SIGUSR1)

    def end_idle_loans(self):
        """From now on, a model that no other host is reading is closed at once."""
        self.process.send_signal(signal.SIGUSR2)

    def report(self):
        return ask_daemon(self.home, 30).listener

    def install(self, model) -> str:
        """The name by which other hosts know it."""
        ExpertStore.connect(model, home=self.home.root).close()
        return model.name if isinstance(model, Path) else model

    def admit(self, home: Home, address: str | None = None) -> Keys:
        """What the one command on each side does."""
        keys = Keys(home)
        keys.trust(address or self.address, self.keys.public())
        self.keys.allow(keys.public())
        return keys


class Relay:
    """Passes connections on to an address, and breaks them when told."""

    def __init__(self, target: str):
        self.seen = bytearray()
        """What went through, while `is_watched`."""
        self.is_watched = False
        self.cut_after: int | None = None
        """So many more bytes go through, and then every connection is cut."""
        self.cuts = 0
        self._target = "127.0.0.1", int(target.rpartition(":")[2])
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets, self._lock = [], threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._server)
        self._server.close()
        self.cut()

    def cut(self):
        ends, self._sockets = self._sockets, []
        for end in ends:
            _shut(end)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._server.accept(), daemon=True).start()

    def _join(self, near, _):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            self._sockets += [near, far]
            back = threading.Thread(target=self._pass, args=(far, near), daemon=True)
            back.start()
            self._pass(near, far)
            back.join()

    def _pass(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(4096):
                self._count(data)
                sink.sendall(data)
        _shut(source)
        _shut(sink)

    def _count(self, data):
        with self._lock:
            if self.is_watched:
                self.seen += data
            if self.cut_after is not None:
                self.cut_after -= len(data)
                if self.cut_after < 0:
                    self.cut_after, self.cuts = None, self.cuts + 1
                    self.cut()


def opened(home, name, spine="original"):
    home.prepare()
    return Opener(home).open(Open(name, "", spine=spine), lambda *_: None, "use")


def bytes_of(model, unit):
    slot = memoryview(bytearray(model.slot_size))
    starts = model.source.load(unit, slot, Hub()).starts
    extents = model.catalog.extents_of(unit)
    return [bytes(slot[at : at + e.length]) for at, e in zip(starts, extents, strict=True)]


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
