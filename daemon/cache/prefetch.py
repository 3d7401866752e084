"""Turns one model's guesses into reads, whenever a reader has nothing better to do. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from deltafin.daemon.cache.lease_table import LeaseTable
from deltafin.daemon.cache.prefetch_policy import Basis, Guess, Guesser, Precision, Timing
from deltafin.daemon.cache.records import Holder
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.leases import Step, WidePass
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.sources.source import Tier

MOST_TRACED = 8


@dataclass
class _Client:
    guesser: Guesser
    steps: list[Step] = field(default_factory=list)
    waiting: list[Guess] = field(default_factory=list)
    """They hold no slot until their read begins, so a stale one is dropped at no cost."""


class Prefetch:
    def __init__(
        self,
        model: OpenModel,
        table: LeaseTable,
        precision: Precision,
        timings: dict[Tier, Timing],
        readers: Callable[[Tier], int],
    ) -> None:
        self._model = model
        self._table = table
        self._precision = precision
        self._timings = timings
        self._readers = readers
        self._units = model.catalog.expert_ranges
        layers = list(self._units)
        self._after = dict(zip(layers, layers[1:] + layers[:1], strict=True))
        self._clients: dict[Holder, _Client] = {}
        self._refill: list[int] = []
        """The hottest last."""

    def join(self, holder: Holder) -> None:
        """Nothing is guessed for a client that has not joined."""
        if holder not in self._clients:
            self._clients[holder] = _Client(Guesser(self._precision, self._timings))
            self.refill()

    def leave(self, holder: Holder) -> None:
        self._clients.pop(holder, None)

    def refill(self) -> None:
        """Fills the slots that are unused, as after a restart, with the hottest experts."""
        heat = self._model.heat.values.ravel()
        units = self._model.catalog.of_kind(Kind.EXPERT)
        hot = np.flatnonzero(heat * self._model.owned[units])
        self._refill = units[hot[np.argsort(heat[hot], kind="stable")]].tolist()

    def end_refill(self) -> None:
        self._refill.clear()

    def check(self, step: Step | WidePass) -> None:
        if step.layer not in self._units:
            raise DaemonError(f"Layer {step.layer} has no experts.")
        if isinstance(step, WidePass) and not step.chosen:
            return
        rows = step.chosen + (step.ahead if isinstance(step, Step) else [])
        widths, experts = {len(row) for row in rows}, len(self._units[step.layer])
        is_table = step.chosen and len(widths) == 1 and 0 < widths.pop() <= experts
        if not is_table or max(map(max, rows)) >= experts:
            raise DaemonError(f"A step must have rows of one length, with ids below {experts}.")

    def step(self, holder: Holder, step: Step) -> None:
        """It is looked at in `advance`, once the reads that are needed have begun."""
        self._table.routed([self._units[step.layer][number] for number in step.chosen[-1]])
        if client := self._clients.get(holder):
            client.steps.append(step)

    def advance(self, now: float) -> None:
        for holder, client in self._clients.items():
            for step in client.steps:
                holder.awaited.clear()
                client.waiting = self._guess(client.guesser, step, now)
            client.steps.clear()
            for guess in list(client.waiting):
                if self._has_reader(guess.tier):
                    client.waiting.remove(guess)
                    self._table.guess(holder, guess.unit)
        if self._refill and self._clients:
            self._go_on_refilling(next(iter(self._clients)))

    def _has_reader(self, tier: Tier) -> bool:
        """Half of them are left to what is needed, however long the guesses take."""
        timing, readers = self._timings[tier], self._readers(tier)
        guessed = len(timing.guessed)
        return guessed < readers // 2 and len(timing.needed) + guessed < readers

    def _go_on_refilling(self, holder: Holder) -> None:
        units = self._refill
        while units and not self._timings[Tier.DRIVE].needed and self._has_reader(Tier.DRIVE):
            unit = units.pop()
            if self._tier(unit) is Tier.DRIVE and not self._table.refill(holder, unit):
                units.clear()

    def _guess(self, guesser: Guesser, step: Step, now: float) -> list[Guess]:
        here, target = self._units[step.layer], self._after[step.layer]
        guesser.arrive(step.layer, {here[number] for row in step.chosen for number in row}, now)
        if step.is_final:
            return []
        ranks: dict[int, int] = {}
        for rank, numbers in enumerate(zip(*step.ahead, strict=True)):
            for number in numbers:
                ranks.setdefault(number, rank)
        ahead = self._guesses(target, Basis.LOOKAHEAD, ranks)
        return guesser.choose(target, ahead, lambda: self._traced(step, target))

    def _traced(self, step: Step, target: int) -> list[Guess]:
        heat = self._model.heat
        # The next token is not known yet, so its first layer has only the heat to go by.
        is_first = target <= step.layer
        scores = heat.values[0] if is_first else heat.likely(step.layer, np.array(step.chosen))
        best = np.argsort(-scores, kind="stable")[:MOST_TRACED].tolist()
        ranks = {number: rank for rank, number in enumerate(best) if scores[number] > 0}
        return self._guesses(target, Basis.TRACES, ranks)

    def _guesses(self, layer: int, basis: Basis, ranks: dict[int, int]) -> list[Guess]:
        units, owned = self._units[layer], self._model.owned
        own = [(units[number], rank) for number, rank in ranks.items() if owned[units[number]]]
        return [Guess(unit, basis, rank, self._tier(unit)) for unit, rank in own]

    def _tier(self, unit: int) -> Tier:
        if unit in self._table.entries:
            return Tier.MEMORY
        return Tier.DRIVE if self._model.source.is_local(unit) else Tier.REMOTE
