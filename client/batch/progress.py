"""How far a batch has come, and how long the rest will take."""

from collections.abc import Sequence
from dataclasses import dataclass

from deltafin.daemon.protocol.activity import Activity, describe_left

NEARLY_DONE = 0.9
"""The most that a line counts while it runs, since it may be longer than the others."""


@dataclass(frozen=True)
class BatchProgress:
    """Of one run."""

    lines: int = 0
    waiting: int = 0
    running: Sequence[Activity] = ()
    answered: int = 0
    tokens: int = 0
    """Of the lines that are answered."""
    seconds: float = 0.0

    def describe(self) -> str:
        done = self.lines - self.waiting - len(self.running)
        tokens = self.tokens + sum(each.output_tokens for each in self.running)
        parts = [
            f"{done:,} of {self.lines:,} line{'s' * (self.lines != 1)} done",
            f"{tokens:,} token{'s' * (tokens != 1)}",
        ]
        return ", ".join(parts + self._left())

    def _left(self) -> list[str]:
        bounds = [each.seconds_left for each in self.running if each.output_tokens]
        known = [seconds for seconds in bounds if seconds is not None]
        bound = max(known) if known and len(known) == len(self.running) else None
        if bound is not None and not self.waiting:
            return [f"at most {describe_left(bound)}"]
        if self.answered:
            usual = max(1, self.tokens / self.answered)
            begun = sum(min(NEARLY_DONE, each.output_tokens / usual) for each in self.running)
            each_s = self.seconds / (self.answered + begun)
            return [f"about {describe_left((self.waiting + len(self.running) - begun) * each_s)}"]
        if bound is not None:
            # Until a line has ended, all are taken to run to the limit of the first ones.
            each_s = (self.seconds + bound) / len(self.running)
            return [f"up to {describe_left(bound + self.waiting * each_s)}"]
        return []
