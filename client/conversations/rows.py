"""Conversations and turns as rows: JSON with a checksum. Damage to one spares the others."""

import contextlib
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec
import xxhash
from msgspec.structs import replace

from deltafin.client.conversations.database import PARTS, has_images, prepare_for_images
from deltafin.client.conversations.records import Conversation, Turn

DAMAGED = "This turn was damaged on the disk, so it is left out of later prompts."

Record = TypeVar("Record")
Key = tuple[object, ...]


def select_conversations(db: Connection, condition: str = "1", *values: str) -> list[Conversation]:
    """The latest question first."""
    rows = db.execute(
        "SELECT CAST(id AS TEXT), CAST(name AS TEXT), CAST(record AS BLOB), checksum "
        f"FROM conversations WHERE {condition} ORDER BY asked_at DESC",
        values,
    )
    found = []
    for id_, name, *row in rows.fetchall():
        conversation, is_sound = _decoded(Conversation, (id_,), *row)
        if not (conversation and is_sound):
            count = "SELECT count(*) FROM turns WHERE conversation = ?"
            (turns,) = db.execute(count, [id_]).fetchone()
            conversation = Conversation(
                str(id_), name, "(damaged)", turns=turns, revision=1, is_damaged=True
            )
        found.append(conversation)
    return found


def put_conversation(db: Connection, conversation: Conversation) -> None:
    id_ = conversation.id
    db.execute(
        "INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) "
        "DO UPDATE SET name = ?2, asked_at = ?3, record = ?4, checksum = ?5",
        [id_, conversation.given_name, conversation.asked_at, *_encoded(conversation, (id_,))],
    )


def delete_conversation(db: Connection, id_: str) -> None:
    db.execute("DELETE FROM conversations WHERE id = ?", [id_])
    replace_turns(db, id_, 0, [])


def select_turns(db: Connection, id_: str, positions: range, with_files: bool) -> list[Turn]:
    turns, texts = _parts(db, "turns", id_, positions), dict[int, list[Any]]()
    if with_files:
        texts = _parts(db, "files", id_, positions)
    found = []
    for position in positions:
        turn, is_sound = _decoded(Turn, (id_, position), *turns.get(position, ()))
        turn = turn or Turn()
        if with_files and turn.files and is_sound:
            contents, is_sound = _decoded(list[str], (id_, position), *texts.get(position, ()))
            pairs = zip(turn.files, contents or (), strict=False)
            turn = replace(turn, files=tuple(replace(file, text=text) for file, text in pairs))
        if not is_sound:
            turn = replace(turn, state="failed", error=DAMAGED, output_ids=(), is_damaged=True)
        found.append(turn)
    return found


def select_questions(db: Connection, most: int) -> list[str]:
    """The latest, oldest first."""
    rows = db.execute(
        "SELECT CAST(turns.record AS BLOB) FROM conversations JOIN turns "
        "ON conversation = id ORDER BY asked_at DESC, position DESC LIMIT ?",
        [most],
    )
    turns = (_decoded(Turn, (), data)[0] for (data,) in rows)
    return [turn.question for turn in turns if turn and turn.question][::-1]


def put_turn(db: Connection, id_: str, position: int, turn: Turn) -> None:
    """Without its files' contents, since a growing answer is written again and again."""
    listed = tuple(replace(file, text="", data=b"") for file in turn.files)
    _put_part(db, "turns", id_, position, replace(turn, files=listed))


def replace_turns(db: Connection, id_: str, start: int, turns: Sequence[Turn]) -> None:
    """All from `start` on."""
    for table in PARTS:
        first = 0 if table == "results" else start  # Each has a whole prompt, so only one is kept.
        db.execute(f"DELETE FROM {table} WHERE conversation = ? AND position >= ?", [id_, first])
    _replace_images(db, id_, start, turns)
    for position, turn in enumerate(turns, start):
        put_turn(db, id_, position, turn)
        if turn.files:
            _put_part(db, "files", id_, position, [file.text for file in turn.files])


def select_image(db: Connection, id_: str, digest: str) -> tuple[str, bytes] | None:
    """Its media type and its file. None if it is absent or damaged."""
    query = (
        "SELECT CAST(media_type AS TEXT), CAST(record AS BLOB), checksum FROM images "
        "WHERE conversation = ? AND digest = ?"
    )
    for kind, data, checksum in db.execute(query, [id_, digest]) if has_images(db) else ():
        if data and _checksum(data, (id_, digest, kind)) == checksum:
            return kind, data
    return None


def select_result(db: Connection, id_: str, position: int) -> dict[str, Any] | None:
    row = _parts(db, "results", id_, range(position, position + 1)).get(position, ())
    result, is_sound = _decoded(dict[str, Any], (id_, position), *row)
    return result if is_sound else None


def put_result(db: Connection, id_: str, position: int, result: dict[str, Any]) -> None:
    _put_part(db, "results", id_, position, result)


def _replace_images(db: Connection, id_: str, start: int, turns: Sequence[Turn]) -> None:
    """A conversation has each once, at the `position` of the first turn that shows it."""
    firsts: dict[str, int] = {}
    files: dict[str, tuple[str, bytes]] = {}
    for position, turn in enumerate(turns, start):
        for file in turn.files:
            if file.image:
                firsts.setdefault(file.image.digest, position)
            if file.image and file.data:
                files[file.image.digest] = file.image.media_type, file.data
    if files:
        prepare_for_images(db)
    elif not has_images(db):
        return
    place = "WHERE conversation = ? AND digest = ?"
    query = "SELECT CAST(digest AS TEXT), CAST(position AS INT) FROM images WHERE conversation = ?"
    for digest, position in db.execute(query, [id_]).fetchall():
        if position in range(start):
            firsts[digest] = position
        elif digest not in firsts:
            db.execute(f"DELETE FROM images {place}", [id_, digest])
        elif position != firsts[digest]:
            db.execute(f"UPDATE images SET position = ? {place}", [firsts[digest], id_, digest])
    for digest, (kind, data) in files.items():
        if not select_image(db, id_, digest):  # A damaged one is replaced.
            row = [id_, digest, firsts[digest], kind, _checksum(data, (id_, digest, kind)), data]
            db.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?)", row)


def _parts(db: Connection, table: str, id_: str, positions: range) -> dict[int, list[Any]]:
    rows = db.execute(
        f"SELECT position, CAST(record AS BLOB), checksum FROM {table} "
        "WHERE conversation = ? AND position >= ? AND position < ?",
        [id_, positions.start, positions.stop],
    )
    return {position: rest for position, *rest in rows}


def _put_part(db: Connection, table: str, id_: str, position: int, record: object) -> None:
    key = id_, position
    db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?, ?)", [*key, *_encoded(record, key)])


def _checksum(data: bytes, key: Key) -> str:
    """Of the key too, since a damaged index can lead to a sound row of another."""
    checksum = xxhash.xxh3_64("".join(f"{part}/" for part in key).encode())
    checksum.update(data)
    return checksum.hexdigest()


def _encoded(record: object, key: Key) -> tuple[bytes, str]:
    data = msgspec.json.encode(record)
    return data, _checksum(data, key)


def _decoded(
    kind: type[Record], key: Key, data: bytes | None = None, checksum: object = None
) -> tuple[Record | None, bool]:
    """What can be read of it, and whether that is what was written."""
    if data:
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(data, type=kind), _checksum(data, key) == checksum
    return None, False
