"""What has come of a request so far: plain values, which only the generating thread writes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from deltafin.client.profile import Profile
from deltafin.client.text.chat import ToolCall

if TYPE_CHECKING:
    from deltafin.client.store.routes import Routes

FinishReason = Literal["stop", "length", "interrupt"]


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Logprob:
    """A token's natural log-probability under the model, before temperature and top-p."""

    id: int
    text: str
    logprob: float | None
    """None for a token that was not chosen now: a resumed one, or one that ends the thinking.

    The first token of a text has none either.
    """
    top: tuple[Candidate, ...] = ()
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True)
class Piece:
    """What one token adds. Both texts are empty while a character is incomplete."""

    text: str = ""
    reasoning: str = ""
    logprob: Logprob | None = None


@dataclass
class Stats:
    """A shared pass counts in full for each reply in it."""

    prefill_s: float = 0.0
    """Until the first new token."""
    decode_s: float = 0.0
    passes: int = 0
    """Those in `decode_s`."""
    cached_tokens: int = 0
    """Of the prompt, those that saved state spared."""
    drafted: int = 0
    accepted: int = 0
    bytes: dict[str, int] = field(default_factory=lambda: {"memory": 0, "drive": 0, "remote": 0})
    """Delivered to this reply, each unit under the slowest tier that it came from."""


@dataclass
class Answer:
    prompt_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    """With the stop id, if it was reached."""
    pieces: list[Piece] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    """One for each output id, if they were asked for."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """Of the prompt's last tokens, once all that were asked for are known."""
    read_tokens: int = 0
    """How far the prompt has come. Rows that are halfway through the layers count half."""
    stop_text: str | None = None
    """The stop string that ended it."""
    seed: int | None = None
    """The one in use, when sampling."""
    routes: list["Routes"] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    profiles: dict[str, Profile] = field(
        default_factory=lambda: {"prefill": Profile(), "decode": Profile()}
    )
    finish_reason: FinishReason | None = None
    error: Exception | None = None
