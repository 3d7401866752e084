"""`deltafin forget`."""

from typing import Annotated

from deltafin.cli.shell.arguments import Json, Yes, switch


def forget(
    everything: Annotated[bool, switch("--all", "Ask, then delete the named ones too.")] = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete all saved state, and the conversations that have no name."""
    from deltafin.cli.actions.chatting import chats

    chats.forget(everything, yes, json)
