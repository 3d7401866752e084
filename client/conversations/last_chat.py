"""Reads `last-chat.json`, in which the first release kept its one conversation."""

from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from deltafin.client.conversations.records import Conversation, Terms, Turn, title_of
from deltafin.tiers.system.records import read_record

VERSION = 1
NAME = "last-chat.json"


class Unfinished(msgspec.Struct):
    output_ids: list[int]
    max_new: int | None
    seed: int | None


class ChatRecord(msgspec.Struct):
    version: int = VERSION
    model: str = ""
    model_id: str = ""
    system: str | None = None
    messages: list[dict[str, str]] = msgspec.field(default_factory=list)
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    effort: str | None = None
    spine: str | None = None
    unfinished: Unfinished | None = None
    weights: str = ""


def read_last_chat(path: Path) -> tuple[Conversation, list[Turn]]:
    """The same file always gets the same id, so a migration that was killed adds it only once."""
    record, time = read_record(path, ChatRecord, VERSION), path.stat().st_mtime
    turns: list[Turn] = []
    for message in record.messages:
        text, is_question = message.get("content", ""), message.get("role") == "user"
        if is_question or not turns:
            turns.append(Turn(text * is_question, (), time, state="done", model=record.model))
        if not is_question:
            reasoning = message.get("reasoning_content", "")
            turns[-1] = replace(turns[-1], text=text, reasoning=reasoning)
    if turns and (rest := record.unfinished):
        turns[-1] = replace(
            turns[-1],
            state="stopped",
            tokens=len(rest.output_ids),
            output_ids=tuple(rest.output_ids),
            max_new=rest.max_new,
            seed=rest.seed,
            effort=record.effort,
            model_id=record.model_id,
            weights=record.weights,
        )
    conversation = Conversation(
        id=xxhash.xxh32_hexdigest(msgspec.json.encode([record, time])),
        title=title_of(turns[0]) if turns else "",
        terms=Terms(record.model, record.system, record.effort, record.spine, record.options),
        turns=len(turns),
        asked_at=time,
        revision=1,
        state=turns[-1].state if turns else "done",
    )
    return conversation, turns
