"""Lets engines take turns at the same work, in ABBA order, and checks the ids of every run."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.measuring import alternating

LEAST_AGREEMENT = 0.85
"""Rounded activations change a pick only near a tie. A wrong conversion changes most of them."""


class Run(NamedTuple):
    ids: list[int]
    rate: float
    """Tokens a second, or runs of a command."""


@dataclass(frozen=True)
class Work:
    prompt: list[int]
    tokens: int
    """New ones. With only one, it is the prompt that is timed."""
    warm_up: list[int]
    """Another prompt, which goes first and is not timed."""
    settling: int = 0
    """New tokens after the first that are not timed either, while a cache finds its contents."""
    closing: int = 0
    """Nor are these last ones, with which a reply ends and saves its state."""

    def timed(self, ids: list[int], started: float, times: list[float]) -> Run:
        """`times` tells when each of the ids was there."""
        if self.tokens == 1:
            return Run(ids, len(self.prompt) / (times[0] - started))
        first, times = times[self.settling], times[: len(times) - self.closing]
        return Run(ids, sum(each > first for each in times) / (times[-1] - first))


def run_model(model, work: Work) -> Run:
    """Deltafin's turn, by the same outside clock as a peer's."""
    if work.warm_up:
        model.complete(work.warm_up, max_new=2).finish()
    started, times = time.perf_counter(), []
    reply = model.complete(work.prompt, max_new=work.tokens)
    for _ in reply:
        times += [time.perf_counter()] * (len(reply.output_ids) - len(times))
    times += [time.perf_counter()] * (len(reply.output_ids) - len(times))
    return work.timed(reply.output_ids, started, times)


def take_turns(
    engines: dict[str, Callable[[], Run]], rounds: int, is_quiet: bool = False
) -> dict[str, list[Run]]:
    runs = {name: [] for name in engines}
    for name in alternating(engines, rounds):
        runs[name].append(engines[name]())
        if not is_quiet:
            print(f"  {name}: {runs[name][-1].rate:.2f}", file=sys.stderr, flush=True)
    return runs


def require_ids(name: str, runs: list[Run], expected: list[int]) -> None:
    for run in runs:
        if run.ids != expected:
            raise SystemExit(f"{name} gave the ids {run.ids} in place of {expected}.")


def disagreements(name: str, runs: list[Run], expected: list[int]) -> list[int]:
    """The positions at which a peer that was fed `expected` would have picked another token."""
    require_ids(name, runs, runs[0].ids)
    pairs = enumerate(zip(runs[0].ids, expected, strict=True))
    others = [position for position, (theirs, ours) in pairs if theirs != ours]
    if len(others) > (1 - LEAST_AGREEMENT) * len(expected):
        raise SystemExit(f"{name} picks other tokens at {others}: it does not run the same model.")
    return others
