"""Which cached experts are worth keeping: the policy that the daemon and replay share. No I/O.

A visit is one pass's use of one layer. A layer's experts age only at its own visits, and the
fullest layer gives way, since one queue for all never hits until it holds a whole token's worth.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from deltafin.warmer.follows import Scores

_RANK_FADES = 0.1
"""At each visit. The router's order foretells the next token, and little beyond."""
_HABIT_FADES = 0.5 ** (1 / 32)
_MOST_REPEATS = 3


class Retention:
    """An expert is numbered `layer * experts + id`, counting only the layers with experts.

    Its score adds three parts of at most 1: whether the last visit used it, how high the router
    ranked it lately, and the share of recent visits that used it. A wide pass uses most
    experts, so there each row counts as a visit, and only for that share.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self._experts = experts
        self._ranks, self._habits, self._scores = np.zeros((3, layers * experts), np.float32)
        self._by_rank = (1 - _RANK_FADES) * np.arange(1, experts + 1, dtype=np.float32) ** -0.5
        self._cached: list[dict[int, None]] = [{} for _ in range(layers)]
        self._is_sorted = [True] * layers
        self._counts = [0] * layers
        self._layer = 0
        self._visit: dict[int, None] = {}
        self._visit_by_score: list[int] = []
        """The coldest first. It is worked out again when it is shorter than the visit."""
        self._is_routed = False
        self._uses = 0
        self.wide: set[int] = set()
        """The layers whose passes are wide."""

    def route_wide(self, layer: int, ids: Sequence[Sequence[int]]) -> None:
        """Gives a wide pass's last rows, before their uses. Without rows, it is narrow again."""
        if not ids:
            self.wide.discard(layer)
            return
        self._enter(layer, is_new=True)
        self.wide.add(layer)
        row, chosen = slice(layer * self._experts, (layer + 1) * self._experts), np.array(ids)
        weights = (1 - _HABIT_FADES) * _HABIT_FADES ** np.arange(len(ids))[::-1]
        shares = np.bincount(chosen.ravel(), weights.repeat(chosen.shape[1]), self._experts)
        self._habits[row] = self._habits[row] * _HABIT_FADES ** len(ids) + shares
        self._ranks[row], self._scores[row] = 0, self._habits[row]
        self._is_sorted[layer] = False

    def route(self, numbers: Sequence[int]) -> None:
        """Gives a visit's experts, best first. Without it, the order of use stands in."""
        if numbers[0] // self._experts in self.wide:
            return
        self._enter(numbers[0] // self._experts, is_new=self._is_routed)
        self._visit = dict.fromkeys(numbers) | self._visit
        self._visit_by_score, self._is_routed = [], True

    def use(self, number: int) -> None:
        if number // self._experts in self.wide:
            self._enter(number // self._experts, is_new=bool(self._visit))
            self.add(number)
            return
        # One use can be told twice. More repeats mean that a client keeps to one layer.
        self._enter(number // self._experts, self._uses > _MOST_REPEATS * len(self._visit))
        self._visit[number] = None
        self._uses += 1
        self.add(number)

    def add(self, number: int) -> None:
        """Notes that an expert is cached. Of those that were never used, the latest goes first."""
        layer = number // self._experts
        if number not in self._cached[layer]:
            self._counts[layer] += 1
            if number in self._visit:
                self._cached[layer][number] = None
            else:
                self._cached[layer] = {number: None} | self._cached[layer]
                self._is_sorted[layer] = False

    def remove(self, number: int) -> None:
        """Its history stays."""
        layer = number // self._experts
        del self._cached[layer][number]
        self._counts[layer] -= 1

    def coldest_first(self) -> Iterator[int]:
        """Every cached expert. Good until the next change."""
        for layer in self._fullest_first():
            if not self._is_sorted[layer]:
                self._sort(layer)
            cached, visit = self._cached[layer], self._visit
            if layer != self._layer:
                yield from cached
                continue
            yield from (number for number in cached if number not in visit)
            if len(self._visit_by_score) < len(visit):
                numbers = np.fromiter(visit, np.intp, len(visit))
                order = np.add(*self._after_use(numbers)).argsort(kind="stable")
                self._visit_by_score = numbers[order].tolist()
            yield from (number for number in self._visit_by_score if number in cached)

    def _fullest_first(self) -> Iterator[int]:
        """Of layers that are equally full, the one whose next visit is last."""
        counts, layer = self._counts, self._layer
        backwards = counts[layer::-1] + counts[:layer:-1]
        yield (first := (layer - backwards.index(max(backwards))) % len(counts))
        # Nearly every search has ended by now.
        layers = [*range(layer, -1, -1), *range(len(counts) - 1, layer, -1)]
        layers.remove(first)
        yield from sorted(layers, key=counts.__getitem__, reverse=True)

    def _sort(self, layer: int) -> None:
        numbers = np.fromiter(self._cached[layer], np.intp, len(self._cached[layer]))
        order = self._scores[numbers].argsort(kind="stable")
        self._cached[layer] = dict.fromkeys(numbers[order].tolist())
        self._is_sorted[layer] = True

    def _after_use(self, numbers: np.ndarray) -> tuple[Scores, Scores]:
        ranks = self._ranks[numbers] * _RANK_FADES + self._by_rank[: len(numbers)]
        return ranks, self._habits[numbers] * _HABIT_FADES + (1 - _HABIT_FADES)

    def _enter(self, layer: int, is_new: bool) -> None:
        if layer == self._layer and not is_new:
            return
        if self._visit:
            self._end_visit()
        self._layer, self._visit, self._is_routed, self._uses = layer, {}, False, 0
        self._visit_by_score = []

    def _end_visit(self) -> None:
        row = slice(self._layer * self._experts, (self._layer + 1) * self._experts)
        numbers = np.fromiter(self._visit, np.intp, len(self._visit))
        after = self._after_use(numbers)
        self._ranks[row] *= _RANK_FADES
        self._habits[row] *= _HABIT_FADES
        self._ranks[numbers], self._habits[numbers] = after
        np.add(self._ranks[row], self._habits[row], out=self._scores[row])
        self._scores[numbers] += 1
        self._is_sorted[self._layer] = False
