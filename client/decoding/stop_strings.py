"""Ends a text at the first stop string, however the tokens cut it."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.reached: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, text: str, is_last: bool = False) -> str:
        """The text that can no longer be part of a stop string."""
        if self.reached:
            return ""
        text = self._held + text
        # The one that ends first, since a finer cut would have stopped there.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.reached = text[start:end]
            return text[:start]
        beginnings = (
            start
            for start in range(0 if is_last else len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        safe = next(beginnings, len(text))
        self._held = text[safe:]
        return text[:safe]
