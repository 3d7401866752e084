"""The messages between clients and the daemon, and how a client finds it."""

from deltafin.daemon.protocol.address import Address, find_daemon, read_address
from deltafin.daemon.protocol.base import Message, Refused, Unknown
from deltafin.daemon.protocol.jobs import (
    Done,
    JobRequest,
    Progress,
    Remove,
    Setup,
    SetupPlan,
    Verify,
)
from deltafin.daemon.protocol.leases import (
    Ask,
    Close,
    Failure,
    Grant,
    Mapping,
    Plan,
    Reserve,
    Update,
    Urgency,
    Want,
)
from deltafin.daemon.protocol.opening import Open, Opened, Opening
from deltafin.daemon.protocol.status import Listen, Report, Status
from deltafin.daemon.protocol.wire import (
    LARGEST_REQUEST,
    VERSION,
    Reply,
    Request,
    decode_reply,
    decode_request,
    encode,
    version_mismatch,
)

__all__ = [
    "LARGEST_REQUEST",
    "VERSION",
    "Address",
    "Ask",
    "Close",
    "Done",
    "Failure",
    "Grant",
    "JobRequest",
    "Listen",
    "Mapping",
    "Message",
    "Open",
    "Opened",
    "Opening",
    "Plan",
    "Progress",
    "Refused",
    "Remove",
    "Reply",
    "Report",
    "Request",
    "Reserve",
    "Setup",
    "SetupPlan",
    "Status",
    "Unknown",
    "Update",
    "Urgency",
    "Verify",
    "Want",
    "decode_reply",
    "decode_request",
    "encode",
    "find_daemon",
    "read_address",
    "version_mismatch",
]
