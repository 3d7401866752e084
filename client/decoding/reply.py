"""A reply: its pieces as they come, and afterwards the whole with its figures."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Literal, Self

from deltafin.client.diagnostics.profile import Profile
from deltafin.client.text.chat import ToolCall
from deltafin.tiers.errors import DeltafinError


@dataclass(frozen=True)
class Piece:
    """What one token adds. Both are empty while a character is incomplete."""

    text: str = ""
    reasoning: str = ""


@dataclass
class Stats:
    prefill_s: float = 0.0
    """Until the first new token."""
    decode_s: float = 0.0
    passes: int = 0
    """Those in `decode_s`."""
    cached_tokens: int = 0
    bytes: dict[str, int] = field(default_factory=lambda: {"memory": 0, "drive": 0, "remote": 0})
    """Delivered to this reply, each unit under the slowest tier that it came from."""


class Reply:
    """An iterator that computes as it is read. The attributes hold what has come so far."""

    def __init__(
        self, prompt_ids: list[int], generate: Callable[["Reply"], Generator[Piece, None, None]]
    ) -> None:
        self.prompt_ids = prompt_ids
        self.output_ids: list[int] = []
        """With the stop id, if it was reached."""
        self.text = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: Literal["stop", "length", "interrupt"] | None = None
        self.stats = Stats()
        self._profiles = {"prefill": Profile(), "decode": Profile()}
        self._error: DeltafinError | None = None
        self._pieces = generate(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        # Else a reply that failed would pass for a finished one.
        if self._error:
            raise self._error
        try:
            return next(self._pieces)
        except DeltafinError as error:
            self._error = error
            raise

    def finish(self) -> Self:
        """Computes the rest."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stops early."""
        self._pieces.close()
        self.finish_reason = self.finish_reason or "interrupt"

    @property
    def profile(self) -> dict[str, dict[str, dict[str, float]]]:
        """For `prefill` and `decode`, each phase's `seconds` and `bytes` per token."""
        return {name: p.per_token() for name, p in self._profiles.items() if p.tokens}
