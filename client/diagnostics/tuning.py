"""Tries the settings that only the user's own machine can decide, one at a time."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from deltafin.client.diagnostics.trial import Changes, Trial
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.sizes import format_size

GAIN = 1.05
"""A setting wins if it is this much faster than the best so far, twice."""
CACHE_SHARES = (0.75, 0.5, 1.15)
COMMAND_BUFFERS = (200, 1000)
"""Operations and megabytes. MLX's own are 40 or 50, which is three of K3's slots."""


class OutOfTime(DeltafinError):
    """A trial did not end within the time that was left."""


class DaemonInUse(DeltafinError):
    """Tuning cannot go on."""


@dataclass
class Attempt:
    settings: Changes
    tokens_per_s: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    """Of each run, against the best settings at that time."""
    result: str = "not tried: out of time"


@dataclass
class Tuning:
    start: Trial
    attempts: list[Attempt] = field(default_factory=list)
    winners: Changes = field(default_factory=dict)


def tune(start: Trial, run: Callable[[Changes], Trial], fixed: Container[str] = ()) -> Tuning:
    """`start` ran with the settings as they are. Those in `fixed` are not tried."""
    tuning, best = Tuning(start), start

    def measure(changes: Changes) -> Trial:
        trial = run(changes)
        if trial.ids != start.ids:
            raise DeltafinError("It gave other tokens: please report it.")
        if new := [text for text in trial.warnings if text not in start.warnings]:
            raise DeltafinError(new[0])
        return trial

    for group in (_wiring, _backends, _caches, _command_buffers, _readers):
        for changes in [each for each in group(best) if not any(name in fixed for name in each)]:
            tuning.attempts.append(attempt := Attempt(changes))
            try:
                # The best runs again in between, since a machine's speed drifts.
                for is_second in (False, True):
                    best = measure(tuning.winners) if is_second else best
                    trial = measure(tuning.winners | changes)
                    attempt.tokens_per_s.append(trial.tokens_per_s)
                    attempt.ratios.append(trial.tokens_per_s / best.tokens_per_s)
                    if attempt.ratios[-1] < GAIN:
                        attempt.result = "same tokens, no clear gain"
                        break
                    attempt.result = "same tokens, not confirmed: out of time"
                else:
                    attempt.result = "same tokens, faster"
                    best, tuning.winners = trial, tuning.winners | changes
            except DaemonInUse:
                raise
            except OutOfTime:
                pass
            except DeltafinError as error:
                attempt.result = f"failed: {error}"
    return tuning


def _wiring(best: Trial) -> Iterator[Changes]:
    if best.is_on_metal:
        yield {"wire": "off" if best.wire else "on"}


def _backends(best: Trial) -> Iterator[Changes]:
    if best.has_gpu:
        yield {"backend": "native" if best.is_on_gpu else "mlx"}


def _caches(best: Trial) -> Iterator[Changes]:
    """A cache that has room for the whole model needs no size."""
    for share in CACHE_SHARES if best.cache < best.model_bytes else ():
        yield {"memory": format_size(best.cache * share).replace(" ", "")}


def _command_buffers(best: Trial) -> Iterator[Changes]:
    for size in COMMAND_BUFFERS if best.is_on_metal else ():
        yield {"ops_per_buffer": str(size), "mb_per_buffer": str(size)}


def _readers(best: Trial) -> Iterator[Changes]:
    for count in (2 * READERS, READERS // 2, READERS) if best.drive_bytes else ():
        if count != (best.readers or READERS):
            yield {"readers": str(count)}
