"""Messages as bytes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import msgpack
import msgspec
from msgspec.msgpack import Decoder

from deltafin.daemon.protocol.activity import Running
from deltafin.daemon.protocol.base import Message, Refused, Unknown
from deltafin.daemon.protocol.jobs import JobReply, JobRequest, Proceed
from deltafin.daemon.protocol.leases import LeaseReply, LeaseRequest
from deltafin.daemon.protocol.opening import Open, Opened, Opening
from deltafin.daemon.protocol.remote import RemoteReply, RemoteRequest
from deltafin.daemon.protocol.status import Listen, Report, Status
from deltafin.tiers import errors

if TYPE_CHECKING:
    import zmq

VERSION = 1
LARGEST_REQUEST = 4_000_000
MALFORMED = "A message is malformed"

Body = TypeVar("Body")
Request = Open | LeaseRequest | Running | Status | Listen | JobRequest | Proceed
Reply = Opening | Opened | LeaseReply | Report | JobReply | Refused | Unknown
Decode = Callable[[bytes], tuple[str, Body]]
"""Gives the epoch too. Between hosts, the sender's release stands in its place."""

_EVENTS, _READABLE = 15, 1  # ZMQ_EVENTS and ZMQ_POLLIN: `status` may not need zmq at all.
_ENVELOPE = Decoder(tuple[int, str, msgspec.Raw])


def encode(epoch: str, message: Message) -> bytes:
    body = msgspec.to_builtins(message, builtin_types=(bytes,))
    # A sentence can quote a file's invalid text.
    return bytes(msgpack.packb([VERSION, epoch, body], unicode_errors="replace"))


def has_message(socket: "zmq.Socket[bytes]") -> bool:
    """A tenth of the cost of a `recv` that fails."""
    return bool(socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]


def _decoding(decoder: "Decoder[Body]") -> Decode[Body]:
    def decode(data: bytes) -> tuple[str, Body]:
        try:
            version, epoch, body = _ENVELOPE.decode(data)
            if version == VERSION:
                return epoch, decoder.decode(body)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise errors.DaemonError(f"{MALFORMED} ({error}).") from error
        raise errors.DaemonError(
            f"The daemon and the client speak different protocols ({version} and {VERSION}): "
            "run `deltafind stop`, then use one release for both."
        )

    return decode


# Prepared once, since working out a union takes far longer than decoding a message.
decode_request: Decode[Request] = _decoding(Decoder(Request))
decode_reply: Decode[Reply] = _decoding(Decoder(Reply))
decode_remote_request: Decode[RemoteRequest] = _decoding(Decoder(RemoteRequest))
decode_remote_reply: Decode[RemoteReply] = _decoding(Decoder(RemoteReply))
