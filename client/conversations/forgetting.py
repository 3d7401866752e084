"""Deletes what tells of conversations outside their database."""

import contextlib

from deltafin.client.conversations import last_chat
from deltafin.client.saved.prompt_folders import delete, prompt_folders
from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import sweep


def forget_state(home: Home) -> int:
    """All saved state and checkpoints, and the first release's conversation. Gives their bytes."""
    size = sum(map(delete, prompt_folders(home.states)))
    for path in [*home.states.glob("*.state*"), *home.states.glob(f"{last_chat.NAME}*")]:
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
            path.unlink()
    return size


def last_chat_is_with(home: Home, model: str) -> bool:
    """It is not migrated for this, since the disk may be full."""
    try:
        return last_chat.read_last_chat(home.states / last_chat.NAME)[0].terms.model == model
    except (FileNotFoundError, NotADirectoryError, StoreError):
        return False


def forget_last_chat_with(home: Home, model: str) -> None:
    sweep(home.states, last_chat.NAME)
    if last_chat_is_with(home, model):
        (home.states / last_chat.NAME).unlink()
