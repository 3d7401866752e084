"""How far a conversation's answer has come, whichever process makes it."""

import contextlib

from deltafin.client.control.launch import ask_daemon
from deltafin.client.conversations.records import Conversation
from deltafin.daemon.protocol.activity import Activity
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.home import Home

PATIENCE_S = 1.0


def label_of(conversation: Conversation) -> str:
    """Of its request in `status`."""
    name = conversation.given_name
    return _label(conversation) + (f" ({name})" if name else "")


def activity_of(home: Home, conversation: Conversation) -> Activity | None:
    """None until its model is loaded."""
    with contextlib.suppress(DeltafinError):
        if report := ask_daemon(home, PATIENCE_S):
            # By its id alone, since it may have been renamed.
            own = (each for each in report.requests if each.label.startswith(_label(conversation)))
            return next(own, None)
    return None


def _label(conversation: Conversation) -> str:
    return f"conversation {conversation.id}"
