"""Ends a text at the first stop string, however the tokens cut it."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.is_reached = False
        self._stops = stops
        self._held = ""

    def push(self, text: str, is_last: bool = False) -> str:
        """The text that can no longer be part of a stop string."""
        if self.is_reached:
            return ""
        text = self._held + text
        # The one that ends first, since a finer cut would have stopped there.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.is_reached = True
            return text[: min(found)[1]]
        beginnings = (
            start
            for start in range(0 if is_last else len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        safe = next(beginnings, len(text))
        self._held = text[safe:]
        return text[:safe]
