"""This host's CURVE keys, the keys that it lets in, and those of the hosts that it reads from."""

import contextlib
import fcntl
import re
import shlex
import socket
from collections.abc import Iterator

import msgspec
import zmq
from zmq.utils import z85

from deltafin.tiers.errors import InputError, StoreError, attempt
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import open_private, private_folder
from deltafin.tiers.system.records import read_record, write_record

VERSION = 1

_KEY = re.compile("[0-9a-f]{64}")
_NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)


class _Secret(msgspec.Struct):
    version: int
    secret: str


class PeerKeys(msgspec.Struct):
    """Public keys, in hexadecimal: ZeroMQ's own Z85 is full of a shell's special characters."""

    version: int
    allowed: dict[str, str] = {}
    """The hosts that may read from this one, by name."""
    trusted: dict[str, str] = {}
    """The hosts that this one reads from, by address."""


def parse_key(text: str) -> str:
    if not _KEY.fullmatch(key := text.strip().lower()):
        raise InputError(
            f"{text!r} is not a key: copy the 64 digits that `deltafind keys` shows on that host."
        )
    return key


def invitation(address: str, key: str) -> str:
    """What to tell whoever has made a daemon listen."""
    named = re.sub(r"//(0\.0\.0\.0|\[::\]):", f"//{socket.gethostname().lower()}:", address)
    return f"Listening at {address}. On each other host, run: {trust_command(named, key)}"


def trust_command(address: str, key: str) -> str:
    return f"deltafind trust {shlex.quote(address)} {key}"  # zsh takes brackets for a pattern.


def allow_command(key: str) -> str:
    name = "".join(c for c in socket.gethostname().partition(".")[0] if c.isalnum() or c == "-")
    is_good = name.isascii() and name[:1].isalnum()
    return f"deltafind allow {key}" + (f" --name {name[:63]}" if is_good else "")


def as_z85(key: str) -> bytes:
    return bytes(z85.encode(bytes.fromhex(key)))


def from_z85(key: bytes | str) -> str:
    return bytes(z85.decode(key)).hex()


class Keys:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._secret = home.keys / "secret.json"
        self._peers = home.keys / "peers.json"

    def secret(self) -> str:
        """Made on first use."""
        if not self._secret.exists():
            with self._locked():
                if not self._secret.exists():
                    write_record(self._secret, _Secret(VERSION, from_z85(zmq.curve_keypair()[1])))
        try:
            is_exposed = self._secret.stat().st_mode & 0o077
            secret = read_record(self._secret, _Secret, VERSION).secret
        except OSError as error:
            raise StoreError(f"Cannot read {self._secret} ({error.strerror}).") from error
        if is_exposed:
            raise StoreError(
                f"{self._secret} is open to other users: `chmod 600` it, or delete it to get a "
                "new key."
            )
        if not _KEY.fullmatch(secret):
            raise StoreError(f"{self._secret} is damaged: delete it to get a new key.")
        return secret

    def public(self) -> str:
        return from_z85(zmq.curve_public(as_z85(self.secret())))

    def peers(self) -> PeerKeys:
        try:
            peers = read_record(self._peers, PeerKeys, VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return PeerKeys(VERSION)
        except OSError as error:
            raise StoreError(f"Cannot read {self._peers} ({error.strerror}).") from error
        if not all(map(_KEY.fullmatch, [*peers.allowed.values(), *peers.trusted.values()])):
            raise StoreError(f"{self._peers} has a damaged key: correct it, or move the file away.")
        return peers

    def allow(self, key: str, name: str | None = None) -> str:
        """Returns the name. A key that was allowed before keeps its name, unless given another."""
        if name is not None and not _NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a key: use letters, digits, dots and dashes.")
        with self._changing() as peers:
            before = next((n for n, known in peers.allowed.items() if known == key), None)
            name = name or before or key[:8]
            if peers.allowed.get(name, key) != key:
                raise InputError(
                    f"Another key is allowed as {name}: give another --name, or run "
                    f"`deltafind revoke {name}` first."
                )
            peers.allowed.pop(before or name, None)
            peers.allowed[name] = key
        return name

    def trust(self, address: str, key: str) -> bool:
        """Whether it took the place of another key."""
        with self._changing() as peers:
            before = peers.trusted.get(address, key)
            peers.trusted[address] = key
        return before != key

    def revoke(self, which: str) -> list[str]:
        """Forgets a name, an address or a key. Returns the names and addresses that are gone."""
        gone = []
        with self._changing() as peers:
            for table in (peers.allowed, peers.trusted):
                for name in [n for n, key in table.items() if which == n or which.lower() == key]:
                    del table[name]
                    gone.append(name)
            if not gone:
                raise InputError(f"{which} is neither allowed nor trusted: see `deltafind keys`.")
        return gone

    @contextlib.contextmanager
    def _changing(self) -> Iterator[PeerKeys]:
        with self._locked():
            peers = self.peers()
            yield peers
            write_record(self._peers, peers)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._home.prepare()
        with attempt(f"write to {self._home.keys}", "free some space."):
            path = private_folder(self._home.keys) / "lock"
            with open(path, "ab", opener=open_private) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
