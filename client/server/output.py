"""What the writers of replies share, in any dialect."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from deltafin.client.decoding.answer import Answer, Logprob, Piece
from deltafin.client.requests.guides import Vocabulary
from deltafin.client.server.errors import ApiError

Json = dict[str, Any]


class TokenUsage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int


def usage_of(answers: Sequence[Answer], choices: int, is_repeat: bool) -> TokenUsage:
    """A prompt counts once, however many choices it has."""
    firsts = answers[::choices]
    prompt = sum(len(answer.prompt_ids) for answer in firsts)
    return TokenUsage(
        prompt,
        prompt if is_repeat else sum(answer.stats.cached_tokens for answer in firsts),
        sum(len(answer.output_ids) for answer in answers),
        sum(answer.reasoning_tokens for answer in answers),
    )


@dataclass
class Growth:
    """What a choice has gained."""

    reasoning: str = ""
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    """Of the text's tokens."""


class Cursor:
    """How far one connection has read a choice."""

    def __init__(self, vocabulary: Vocabulary, has_markup: bool = True) -> None:
        self._vocabulary = vocabulary
        self._has_markup = has_markup
        self._read = 0
        self._pending: list[Logprob] = []

    def read(self, pieces: Sequence[Piece]) -> Growth:
        growth, new = Growth(), pieces[self._read :]
        self._read += len(new)
        for piece in new:
            growth.reasoning += piece.reasoning
            growth.text += piece.text
            self._pending += [piece.logprob] if piece.logprob else []
            # A token without text is part of a character or is held back, unless a tag ends so.
            if piece.text:
                growth.logprobs += self._pending
            if piece.text or piece.reasoning or self._ends_tag(piece):
                self._pending = []
        return growth

    def _ends_tag(self, piece: Piece) -> bool:
        logprob = piece.logprob
        return bool(logprob and self._has_markup and self._vocabulary.is_control(logprob.id))


class Output(Protocol):
    """Writes one reply: either as the events of a stream, in this order, or whole."""

    def begin(self) -> Iterator[str]: ...

    def grow(self, answers: Sequence[Answer]) -> Iterator[str]: ...

    def keep_alive(self) -> str: ...

    def end(self, answers: Sequence[Answer], usage: TokenUsage) -> Iterator[str]: ...

    def fail(self, error: ApiError) -> str: ...

    def whole(self, answers: Sequence[Answer], usage: TokenUsage) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def to_json(value: Json) -> str:
    # In ASCII, since some clients also end a line at Unicode's separators.
    return json.dumps(value, separators=(",", ":"))


def named_event(kind: str, /, **fields: Any) -> str:
    """A server-sent event whose data repeats its name as `type`."""
    return f"event: {kind}\ndata: {to_json({'type': kind} | fields)}\n\n"


def warnings_of(notes: Sequence[str]) -> Json:
    """A history is never refused, and its sender may not see the server's log."""
    return {"warnings": list(dict.fromkeys(notes))} if notes else {}


def timings_of(answers: Sequence[Answer]) -> Json:
    """As llama.cpp's server gives them. Choices share their passes, so the longest time counts."""
    stats = [answer.stats for answer in answers]
    cached = sum(each.cached_tokens for each in stats)
    read = sum(len(answer.prompt_ids) for answer in answers) - cached
    made = sum(len(answer.output_ids) for answer in answers)
    # An answer's first token comes of its prompt's time.
    decoded = sum(each.passes + each.accepted for each in stats)
    timings: Json = {"cache_n": cached}
    for name, count, timed, seconds in (
        ("prompt", read, read, max(each.prefill_s for each in stats)),
        ("predicted", made, decoded, max(each.decode_s for each in stats)),
    ):
        timings |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds}
        timings[f"{name}_per_token_ms"] = 1000 * seconds / timed if timed else 0.0
        timings[f"{name}_per_second"] = timed / seconds if seconds else 0.0
    timings["draft_n"] = sum(each.drafted for each in stats)
    return timings | {"draft_n_accepted": sum(each.accepted for each in stats)}
