"""What both ends of a connection between hosts set up alike."""

import socket

import zmq

from deltafin.tiers.names.addresses import SCHEME
from deltafin.tiers.system.machine import usable_cores

MOST_IO_THREADS = 4
KEEPALIVE_S = 30
MORE = int(zmq.NOBLOCK | zmq.SNDMORE)  # Joining flags is slow.


def new_context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Its I/O threads do the encryption, each for some of the connections."""
    return zmq.Context(io_threads=min(MOST_IO_THREADS, usable_cores()))


def new_socket(context: "zmq.Context[zmq.Socket[bytes]]", kind: int) -> "zmq.Socket[bytes]":
    new = context.socket(kind)
    new.linger = 0
    new.tcp_keepalive = 1
    new.tcp_keepalive_idle = KEEPALIVE_S
    return new


def resolve(address: str) -> str:
    """With the host as a number, IPv4 first. ZeroMQ's own look-up stalls other connections."""
    host, _, port = address.removeprefix(SCHEME).rpartition(":")
    if host == "*":
        return address
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from error
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if family == socket.AF_INET:
        return f"{SCHEME}{place[0]}:{port}"
    # A `.local` name may have only a link-local address, which is of no use without its interface.
    zone = f"%{place[3]}" if len(place) == 4 and place[3] else ""
    return f"{SCHEME}[{place[0]}{zone}]:{port}"
