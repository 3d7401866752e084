"""One timed answer of `bench --tune`. As a program, it runs one and prints what it found."""

import contextlib
import itertools
import math
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace

import msgspec

from deltafin.client.diagnostics.bench import FEWEST_TOKENS, token_costs
from deltafin.client.model import load_with
from deltafin.client.observer import Observer
from deltafin.daemon.settings import Settings, load_settings
from deltafin.tiers.errors import DeltafinError, ModelError

STRETCH_S, MOST_TOKENS = 3.0, 100

Changes = dict[str, str]
"""Settings, as config.toml would have them."""


@dataclass
class Trial:
    tokens: int
    """So many filled the cache, and as many more were timed."""
    tokens_per_s: float
    ids: list[int]
    drive_bytes: int
    cache: int
    model_bytes: int
    has_gpu: bool
    is_on_gpu: bool
    is_on_metal: bool
    wire: bool
    readers: int | None
    machine: dict[str, str]
    warnings: list[str]


class _Warned(Observer):
    def __init__(self) -> None:
        self.texts: list[str] = []

    def warn(self, text: str) -> None:
        self.texts.append(text)


def run_trial(settings: Settings, tokens: int) -> Trial:
    """With 0 `tokens`, as many as take a few seconds."""
    plain = replace(settings, draft="off", saved_state=0, trace="off", warnings=())
    ids, total, heard = list[int](), Counter[str](), _Warned()
    with (
        load_with(plain, heard) as model,
        contextlib.closing(token_costs(model, ids)) as costs,
    ):
        count, end = 0, math.inf
        for count, _ in enumerate(itertools.islice(costs, tokens or MOST_TOKENS), 1):
            end = min(end, time.monotonic() + STRETCH_S)  # From the prompt's end on.
            if not tokens and count >= FEWEST_TOKENS and time.monotonic() > end:
                break
        timed = list(itertools.islice(costs, count))
        if not timed:
            raise ModelError("This model ends its texts too soon to be timed: give fewer --tokens.")
        for cost in timed:
            total.update(cost)
        import mlx.core as mx  # Only now, when the settings have reached it.

        info = model.info
        return Trial(
            tokens=count,
            tokens_per_s=len(timed) * 1e6 / total["microseconds"],
            ids=list(ids),
            drive_bytes=total["drive"],
            cache=info.cache,
            model_bytes=info.size,
            has_gpu=mx.metal.is_available() or mx.cuda.is_available(),
            is_on_gpu=info.is_on_gpu,
            is_on_metal=info.is_on_gpu and mx.metal.is_available(),
            wire=settings.wire,
            readers=settings.readers,
            machine=model.description,
            warnings=heard.texts,
        )


if __name__ == "__main__":
    try:
        found = run_trial(load_settings(), int(sys.argv[1]))
    except DeltafinError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(found))
