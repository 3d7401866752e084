"""Foretells a router's choice one layer early, in whichever way has been right more often."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deltafin.client.arrays import Array

Preview = Callable[[Any, list[Any]], Any]
"""A guess at a router's input, from the input and the stream of the router before it."""

FIRST_TRIALS = 8
TRIAL_EVERY = 16
FADING = 0.95


class Lookahead:
    """A trial computes all the previews, and costs a router's product for each."""

    def __init__(self, previews: list[Preview]) -> None:
        self.previews = previews
        self.recalls = [0.0] * len(previews)
        """Fading sums, over the trials."""
        self.tried: list[Array] = []
        """In a trial, the experts that each of `due` foretold."""
        self._order = list(range(len(previews)))
        self._looks = 0

    def due(self) -> list[Preview]:
        """The best comes first."""
        if len(self.previews) == 1:
            return self.previews
        self._looks += 1
        is_trial = self._looks <= FIRST_TRIALS or self._looks % TRIAL_EVERY == 0
        return [self.previews[number] for number in self._order[: None if is_trial else 1]]

    def judge(self, chosen: Array) -> None:
        """Takes the router's true choice for the rows of the trial."""
        tried, self.tried = self.tried, []
        if chosen.shape != tried[0].shape:
            return  # A sequence has left the pass, or joined it.
        for number, ids in zip(self._order, tried, strict=True):
            recall = float(np.mean((chosen[:, :, None] == ids[:, None, :]).any(axis=2)))
            self.recalls[number] = FADING * self.recalls[number] + recall
        self._order.sort(key=lambda number: -self.recalls[number])
