"""What followed what: how often each expert came after each of the layer before. No I/O."""

import numpy as np
import numpy.typing as npt

from deltafin.warmer.traces.records import Ids

MOST_BYTES = 80 << 20
"""K3 takes 73 MB. In a larger model, several experts would share a row."""
MOST_ROWS = 64
"""A guess looks at no more of a pass's rows, which by then use most of a layer anyway."""
_DOUBT = 4.0
"""A row starts as if from this many tokens that went by heat alone."""

Scores = npt.NDArray[np.float32]


class FollowCounts:
    """A count is one byte. A row that would overflow is halved, so that old uses fade."""

    def __init__(self, layers: int, experts: int) -> None:
        sources = max(1, min(experts, MOST_BYTES // max(1, layers * experts)))
        self.counts = np.zeros((max(0, layers - 1), sources, experts), np.uint8)
        """[layer, an expert of that layer, an expert of the next]"""

    def add(self, layers: Ids | int, before: Ids, after: Ids) -> None:
        """`before` is [rows, top_k] in `layers`, which is one or [rows, 1]."""
        _, sources, experts = self.counts.shape
        table, flat = self.counts.reshape(-1, experts), self.counts.reshape(-1)
        firsts = (layers * sources + before.astype(np.int32) % sources) * experts
        pairs = firsts[:, :, None] + after.astype(np.int32)[:, None, :]
        cells, sums = np.unique(pairs, return_counts=True)
        sums += flat[cells]
        if (is_over := sums > 255).any():
            rows = cells // experts
            shifts = np.zeros(len(table), np.uint8)
            np.maximum.at(shifts, rows[is_over], np.log2(sums[is_over]).astype(np.uint8) - 7)
            full = np.flatnonzero(shifts)
            table[full] >>= shifts[full, None]
            sums >>= shifts[rows]
        flat[cells] = sums

    def likely(self, layer: int, ids: Ids, heat: Scores) -> Scores:
        """The chance of each expert of the layer after `layer`, whose own heat is `heat`."""
        top_k, total = ids.shape[1], float(heat.sum())
        prior = heat * (_DOUBT * top_k / total) if total else heat
        counts = self.counts[layer, ids[-MOST_ROWS:] % self.counts.shape[1]] + prior
        shares = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
        # Each of a row's experts votes, and a token picks as many experts as there are votes.
        chances = np.minimum(shares.sum(axis=1), 1)
        return np.asarray(1 - np.prod(1 - chances, axis=0), np.float32)
