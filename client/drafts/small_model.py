"""Drafts from a small language model, which reads the latest part of the text."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np

from deltafin.client.arrays import Array, shared_length
from deltafin.client.drafts.drafter import Drafter, Drafting, DraftToken
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.kv_cache import Cache, KVCache
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.tiers.errors import ModelError

WINDOW = 2048
"""The most tokens that a draft model sees. At that many it starts again from the later half."""
CHUNK = 128
UNSETTLED = 4
"""Tokens at the end of a text that may be cut differently once it has grown."""
MOST_STEPS = 48
"""Of the draft model, for one draft."""


class SmallModel(Protocol):
    tokenizer: Tokenizer
    stop_ids: Collection[int]
    vocabulary: int
    context: int
    footprint: Footprint

    def make_cache(self) -> list[Cache]: ...

    def run(
        self, ids: Sequence[int], caches: list[Cache], scored: int
    ) -> tuple[Array, list[Cache]]:
        """The last `scored` rows' logits, and the caches after. Those given stay as they are."""

    def close(self) -> None: ...


def window_of(model: SmallModel) -> int:
    return max(8, min(WINDOW, model.context - MOST_STEPS))


def likeliest(logits: Array) -> DraftToken:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        raise ModelError("its weights are damaged, since it computed NaN")
    return DraftToken(token, float(1 / np.exp(logits - logits[token]).sum()))


class Reader:
    """Follows a text whose end keeps changing, and computes only what is new."""

    def __init__(self, model: SmallModel) -> None:
        self._model = model
        self._ids: list[int] = []
        # A recurrent state cannot be cut, so the recent ones are kept to go back to.
        self._states: deque[tuple[int, list[Cache]]] = deque(maxlen=MOST_STEPS)

    def logits(self, ids: Sequence[int], scored: int = 1) -> Array:
        """[scored, vocabulary], after each of the last ids."""
        start, caches = self._go_back(min(shared_length(self._ids, ids), len(ids) - scored))
        self._ids = list(ids)
        while True:
            end = len(ids) if len(ids) - start < CHUNK + scored else start + CHUNK
            if self._model.footprint.state and len(ids) - start > 2 * UNSETTLED:
                end = min(start + CHUNK, len(ids) - UNSETTLED)
            logits, caches = self._model.run(ids[start:end], caches, scored)
            self._states.append((start := end, caches))
            if end == len(ids):
                return logits

    def _go_back(self, most: int) -> tuple[int, list[Cache]]:
        states = self._states
        while states and states[-1][0] > most:
            _, caches = states.pop()
            if all(isinstance(cache, KVCache) for cache in caches):
                states.clear()
                return most, [cache.cut(most) for cache in caches if isinstance(cache, KVCache)]
        return states[-1] if states else (0, self._model.make_cache())


class ModelDrafter(Drafter):
    """For a draft model that has the main model's tokenizer."""

    name = "model"

    def __init__(self, model: SmallModel) -> None:
        self.model, own = model, model.footprint
        size = own.working(window_of(model) + MOST_STEPS, CHUNK) + MOST_STEPS * own.state
        # The window bounds a request's, so it is all state, which `working` counts twice.
        self.footprint = Footprint(state=size // 2, per_position=0, per_row=0)

    def start(self) -> Drafting:
        return _Following(self.model)

    def close(self) -> None:
        self.model.close()


class _Following(Drafting):
    def __init__(self, model: SmallModel) -> None:
        self._model = model
        self._reader = Reader(model)
        self._start: int | None = None

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        if self._start is None and len(seen := self._seen(ids)) > 1:
            # Not lazily, or the prompt's time would be taken for what every draft token costs.
            self._reader.logits(seen[:-1])
        return self._continue(ids)

    def _seen(self, ids: Sequence[int]) -> list[int]:
        window, self._start = window_of(self._model), self._start or 0
        if len(ids) - self._start > window:
            self._start = len(ids) - window // 2
        return [token for token in ids[self._start :] if token < self._model.vocabulary]

    def _continue(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        seen = self._seen(ids)
        for _ in range(MOST_STEPS if seen else 0):
            drafted = likeliest(self._reader.logits(seen)[0])
            yield drafted
            seen.append(drafted.token)
