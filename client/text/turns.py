"""Rearranges a conversation for templates that would drop or mismatch some of its messages."""

import itertools
from typing import Any

from deltafin.tiers.errors import InputError

Fields = dict[str, Any]
"""A message as a template reads it. Its text spells no control token."""


def with_one_system(messages: list[Fields]) -> list[Fields]:
    """The same, with all system messages joined at the front."""
    system = [each["content"] for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def answered(messages: list[Fields]) -> dict[int, Fields]:
    """The call that each tool message answers, by the message's place."""
    found: dict[int, Fields] = {}
    waiting: list[Fields] = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
        elif message["role"] == "tool":
            if not waiting:
                raise InputError(
                    f"The tool message messages[{place}] answers no call; "
                    "put it after the assistant's message that has the call."
                )
            ids, wanted = [call.get("id") for call in waiting], message.get("tool_call_id")
            found[place] = waiting.pop(ids.index(wanted) if wanted in ids else 0)
    return found


def in_call_order(messages: list[Fields]) -> list[Fields]:
    """For a template that writes no ids, so that only their order ties results to calls."""
    ordered: list[Fields] = []
    for is_result, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        turns = list(run)
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if ordered else []
        if is_result and all(turn.get("tool_call_id") in ids for turn in turns):
            turns.sort(key=lambda turn: ids.index(turn.get("tool_call_id")))
        ordered += turns
    return ordered
