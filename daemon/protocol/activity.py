"""How far a running request has come: as a value, in words, and as told to the daemon."""

from typing import Literal

import msgspec

from deltafin.daemon.protocol.base import Count, Message
from deltafin.tiers.sizes import format_duration

Phase = Literal["queued", "prompt", "thinking", "answer", "parked"]


class Activity(msgspec.Struct, frozen=True):
    label: str
    phase: Phase
    layer: int
    """Those that the pass under way is through."""
    layers: int
    read_tokens: int
    """Of the prompt, with those that saved state spared."""
    prompt_tokens: int
    output_tokens: int
    seconds_left: float | None
    """Until the first token, and after that at most until the last. None while it is unknown."""
    seconds_per_token: float | None


class TimeShares(msgspec.Struct, frozen=True):
    """What a client's passes have lately spent their time on. The three shares add up to 1."""

    waiting: float
    computing: float
    overhead: float
    rates: dict[str, float]
    """Bytes of weights used in a second of those passes, by the tier that they came from."""


class Running(Message, frozen=True):
    """All of a client's requests, in place of those that it told of before. It is not answered."""

    client: str
    """The routing id that has the model open. This comes on another socket, which never waits."""
    requests: list[Activity] = []
    load: TimeShares | None = None
    routed: list[tuple[Count, list[Count]]] = []
    """Each layer that was routed since the last message, with its latest experts."""


def describe_activity(activity: Activity) -> str:
    """Such as `Reading the prompt: layer 12 of 93, 2,600 of 20,000 tokens, 9 min left`."""
    read = f"{activity.read_tokens:,} of {_tokens(activity.prompt_tokens)}"
    made, each = _tokens(activity.output_tokens), activity.seconds_per_token
    left = [] if activity.seconds_left is None else [describe_left(activity.seconds_left)]
    if activity.phase in ("queued", "parked"):
        done = f"{made} made" if activity.output_tokens else f"{read} of the prompt read"
        return f"{'Waiting its turn' if activity.phase == 'queued' else 'Parked'}: {done}"
    if activity.phase == "prompt":
        return f"Reading the prompt: {', '.join([describe_layer(activity), read, *left])}"
    parts = [made]
    # Of a quick pass, the layer would only flicker.
    if activity.layer and not (each and each < 1):
        parts.insert(0, describe_layer(activity))
    if each:
        parts.append(f"{1 / each:.1f} a second" if each < 1 else f"{each:.1f} s each")
    parts += [f"at most {text}" for text in left]
    return f"{'Thinking' if activity.phase == 'thinking' else 'Answering'}: {', '.join(parts)}"


def describe_layer(activity: Activity) -> str:
    """The one that is being computed, counted from 1."""
    return f"layer {min(activity.layer + 1, activity.layers)} of {activity.layers}"


def describe_left(seconds: float) -> str:
    return f"{format_duration(max(1, seconds))} left"


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count != 1)}"
