"""Rearranges a conversation for templates that would drop, mismatch or refuse some messages."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from deltafin.client.text import json_text

Fields = dict[str, Any]
"""A message as a template reads it."""


def with_one_system(messages: list[Fields]) -> list[Fields]:
    """The same, with all system messages joined at the front."""
    system = [each["content"] for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *others] if system else others


def without_system(messages: Iterable[Mapping[str, Any]]) -> list[Fields]:
    """Each system message stays in its place, as the user's."""
    return [{**m, "role": "user"} if m["role"] == "system" else dict(m) for m in messages]


def answered(messages: list[Fields]) -> dict[int, Fields]:
    """The call that each tool message answers, if any, by the message's place."""
    found: dict[int, Fields] = {}
    waiting: list[Fields] = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
        elif message["role"] == "tool" and waiting:
            ids, wanted = [call.get("id") for call in waiting], message.get("tool_call_id")
            found[place] = waiting.pop(ids.index(wanted) if wanted in ids else 0)
    return found


def without_strays(messages: list[Fields]) -> list[Fields]:
    """A result whose call is gone, as after a history was trimmed, is told by the user."""
    known = answered(messages)
    return [
        _told(each) if each["role"] == "tool" and place not in known else each
        for place, each in enumerate(messages)
    ]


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


def with_ids(messages: list[Fields], id_of: Callable[[str, int], str]) -> list[Fields]:
    """Each call gets the id for its name and its number, and so does its result."""
    messages = without_strays(messages)
    results, numbers = answered(messages), itertools.count()
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["id"] = id_of(call["function"]["name"], next(numbers))
    for place, call in results.items():
        messages[place]["tool_call_id"] = call["id"]
    return messages


def has_calls(messages: list[Fields]) -> bool:
    return any(each.get("tool_calls") or each["role"] == "tool" for each in messages)


def without_calls(messages: list[Fields]) -> list[Fields]:
    """Calls and their results as ordinary text."""
    turns = []
    for message in messages:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        lines = [f"{each['name']}({json_text.spaced(each['arguments'])})" for each in functions]
        turn = {name: value for name, value in message.items() if name != "tool_calls"}
        turn["content"] = joined([message["content"], *lines])
        turns.append(_told(turn) if message["role"] == "tool" else turn)
    return turns


def rearrangements(messages: list[Fields]) -> Iterator[tuple[list[Fields], str]]:
    """Ever plainer forms for a template that refuses, each with what was done."""
    messages = [_with_objects(message) for message in messages]
    yield messages, "past arguments that are no JSON object are shown inside one"
    messages = _alternating(without_strays(messages))
    yield messages, "its turns are made to alternate, with the user's first"
    users = without_system(messages)
    yield _alternating(without_calls(users)), "it is shown as plain turns of user and assistant"


def _with_objects(message: Fields) -> Fields:
    calls = []
    for call in message.get("tool_calls", ()):
        given = call["function"]["arguments"]
        arguments = given if isinstance(given, dict) else {"arguments": given}
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _alternating(messages: list[Fields]) -> list[Fields]:
    first = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    rest = without_system(messages[first:])
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": ""})
    turns = with_one_system(messages[:first])
    for role, run in itertools.groupby(rest, lambda each: each["role"]):
        same = list(run)
        if role != "tool":
            calls = [call for each in same for call in each.get("tool_calls", ())]
            content = joined([each["content"] for each in same])
            same = [same[-1] | {"content": content} | ({"tool_calls": calls} if calls else {})]
        turns += same
    return turns


def _told(result: Fields) -> Fields:
    return {"role": "user", "content": f"A tool gave this result:\n{result['content']}"}


def joined(texts: list[str]) -> str:
    """As paragraphs."""
    return "\n\n".join(filter(None, texts))
