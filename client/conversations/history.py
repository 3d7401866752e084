"""A home's conversations. Any number of processes and threads share them."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from deltafin.client.conversations import last_chat, rows
from deltafin.client.conversations.database import Database
from deltafin.client.conversations.locks import AnswerLocks
from deltafin.client.conversations.records import (
    Attachment,
    Conversation,
    Terms,
    Turn,
    checked_name,
)
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import InputError, StoreError, explained
from deltafin.tiers.home import Home
from deltafin.tiers.system.records import DamagedError

_EMPTY = "name IS NULL AND id NOT IN (SELECT conversation FROM turns WHERE position = 0)"
"""What `/clear` leaves, for `--continue` to find."""


class UnknownConversationError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"No conversation is named {name!r}: `deltafin chats` lists them.")


class ConflictError(InputError):
    """Another process, or another tab, is at work on the conversation."""


class History:
    def __init__(self, home: Home | None) -> None:
        """Without a home, nothing outlasts this object."""
        self._database = Database(home.conversations if home else None)
        self._last_chat = home.states / last_chat.NAME if home else None
        self.locks, self.is_kept = AnswerLocks(home), home is not None

    def migrate(self) -> None:
        """Takes in the first release's conversation. Its file goes only after the commit."""
        if not (path := self._last_chat):
            return
        try:
            conversation, turns = last_chat.read_last_chat(path)

            def add(db: Connection) -> None:
                if not rows.select_conversations(db, "id = ?", conversation.id):
                    rows.put_conversation(db, conversation)
                    rows.replace_turns(db, conversation.id, 0, turns)

            self._database.write(add, creates=True)
            path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise StoreError(explained(error)) from error

    def all(self) -> list[Conversation]:
        """The latest question first. One may have no turns, after `/clear`."""
        return self._database.read(self._select)

    def listed(self) -> list[Conversation]:
        return [each for each in self.all() if each.turns or each.given_name]

    def find(self, name: str) -> Conversation | None:
        """By its name or its id."""
        return self._database.read(lambda db: self._find(db, checked_name(name)))

    def read(
        self, name: str, part: slice = slice(None), with_files: bool = True
    ) -> tuple[Conversation, list[Turn]]:
        """It and those of its turns, as they were at one moment."""

        def select(db: Connection) -> tuple[Conversation, list[Turn]]:
            found = self._get(db, checked_name(name))
            positions = range(found.turns)[part]
            turns = rows.select_turns(db, found.id, positions, with_files)
            running = found.turns - 1 if found.state == "running" else None
            for place, (position, turn) in enumerate(zip(positions, turns, strict=True)):
                if turn.state == "running" and position != running:
                    turns[place] = replace(turn, state="interrupted")
            return found, turns

        found, turns = self._database.read(select)
        return found, self._with_images(found.id, turns) if with_files else turns

    def image(self, id_: str, digest: str) -> tuple[str, bytes] | None:
        """Its media type and its file. None if it is absent or damaged."""
        with contextlib.suppress(DamagedError):
            return self._database.read(lambda db: rows.select_image(db, id_, digest))
        return None

    def result(self, conversation: Conversation) -> dict[str, Any] | None:
        """Of its last answer, as `--json` prints it."""
        place = conversation.id, conversation.turns - 1
        return self._database.read(lambda db: rows.select_result(db, *place))

    def latest_questions(self, most: int) -> list[str]:
        return self._database.read(lambda db: rows.select_questions(db, most))

    def add_empty(self, terms: Terms) -> Conversation:
        conversation = Conversation(terms=terms, asked_at=time.time(), revision=1)
        self.save(conversation, [])
        return conversation

    def save(
        self, conversation: Conversation, last_turns: Sequence[Turn], may_add: bool = True
    ) -> None:
        """They replace its turns from their place on. A name that it was given meanwhile stays."""

        def put(db: Connection) -> None:
            if stored := rows.select_conversations(db, "id = ?", conversation.id):
                rows.put_conversation(db, replace(conversation, given_name=stored[0].given_name))
            elif not may_add:
                return
            else:
                self._check_free(db, conversation.name)
                for each in rows.select_conversations(db, _EMPTY):
                    if not each.turns:
                        rows.delete_conversation(db, each.id)
                rows.put_conversation(db, conversation)
            start = conversation.turns - len(last_turns)
            rows.replace_turns(db, conversation.id, start, last_turns)

        self._database.write(put, creates=may_add)

    def update(
        self, id_: str, turn: Turn, result: dict[str, Any] | None = None, **changes: Any
    ) -> bool:
        """Of its last turn. False if the conversation has been deleted."""

        def put(db: Connection) -> bool:
            for found in rows.select_conversations(db, "id = ?", id_):
                rows.put_conversation(db, replace(found, state=turn.state, **changes))
                rows.put_turn(db, id_, found.turns - 1, turn)
                if result:
                    rows.put_result(db, id_, found.turns - 1, result)
                return True
            return False

        return self._database.write(put)

    def mark_seen(self, conversation: Conversation) -> None:
        def put(db: Connection) -> None:
            for found in rows.select_conversations(db, "id = ?", conversation.id):
                if found.revision == conversation.revision:
                    rows.put_conversation(db, replace(found, is_unseen=False))

        self._database.write(put)

    def rename(self, name: str, new_name: str) -> None:
        def put(db: Connection) -> None:
            found, wanted = self._get(db, checked_name(name)), checked_name(new_name)
            if wanted not in (found.name, found.id):
                self._check_free(db, wanted)
            (stored,) = rows.select_conversations(db, "id = ?", found.id)
            rows.put_conversation(db, replace(stored, given_name=wanted))

        self._database.write(put)

    def delete(self, is_chosen: Callable[[Conversation], bool]) -> list[Conversation]:
        """Gives those that went. Their answers stop."""

        def delete(db: Connection) -> list[Conversation]:
            found = rows.select_conversations(db)
            chosen = list(filter(is_chosen, found))
            if self.is_kept and len(chosen) == len(found):
                self._database.delete(db)
            else:
                for each in chosen:
                    rows.delete_conversation(db, each.id)
            return chosen

        chosen = self._database.write(delete)
        for each in chosen:
            self.locks.ask_to_stop(each.id)
        return chosen

    def delete_all(self) -> list[Conversation]:
        """Even if the file cannot be read."""
        with contextlib.suppress(StoreError):
            return self.delete(lambda _: True)
        self._database.delete()
        return []

    def size(self) -> int:
        return self._database.size()

    def _with_images(self, id_: str, turns: Sequence[Turn]) -> list[Turn]:
        """Each in a transaction of its own, so that a broken page costs only its image."""
        image = functools.cache(self.image)

        def filled(file: Attachment) -> Attachment:
            found = file.image and image(id_, file.image.digest)
            return replace(file, data=found[1]) if found else file

        return [replace(turn, files=tuple(map(filled, turn.files))) for turn in turns]

    def _select(self, db: Connection, *condition: str) -> list[Conversation]:
        """Within the transaction, since an answer that ends commits before it lets go its lock."""
        return [
            replace(each, state="interrupted")
            if each.state == "running" and not self.locks.is_taken(each.id)
            else each
            for each in rows.select_conversations(db, *condition)
        ]

    def _find(self, db: Connection, name: str) -> Conversation | None:
        return next(iter(self._select(db, "name = ?1 OR id = ?1", name)), None)

    def _get(self, db: Connection, name: str) -> Conversation:
        if found := self._find(db, name):
            return found
        raise UnknownConversationError(name)

    def _check_free(self, db: Connection, name: str) -> None:
        if self._find(db, name):
            raise ConflictError(f"Another conversation is named {name!r}: choose another name.")


def open_history(home: Home, warn: Callable[[str], None] | None) -> History:
    """Without `warn`, a migration that fails raises."""
    history = History(home)
    try:
        history.migrate()
    except StoreError as error:
        if not warn:
            raise
        warn(f"The conversation of an earlier release is not taken over. {error}")
    return history


def history_for(settings: Settings, warn: Callable[[str], None] | None) -> History:
    """Where new questions go."""
    return History(None) if settings.saved_state == 0 else open_history(settings.home, warn)
