"""Hides control-token spellings in a request's data while a template renders it."""

import re
import secrets
from collections.abc import Mapping
from typing import Any


def new_secret() -> str:
    """A mark that no request holds. Digits pass unchanged through tojson, trim and upper."""
    return str(10**39 + secrets.randbelow(9 * 10**39))


class ControlEscape:
    """Once data is hidden, every spelling left in the rendered text is the template's own."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._spellings = {str(token): spelling for spelling, token in controls.items()}
        longest_first = sorted(controls, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        tags = (spelling for spelling in controls if not spelling[:1].isalnum())
        self._beginnings = tuple({tag[:length] for tag in tags for length in range(1, len(tag))})
        self._secret = new_secret()
        self._stand_in = re.compile(f"{self._secret}([0-9]*?){self._secret}")

    def hide(self, data: Any) -> Any:
        """A copy of JSON data, keys included, that spells no control token."""
        if isinstance(data, dict):
            return {self._hide_text(key): self.hide(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hide(item) for item in data]
        return self._hide_text(data) if isinstance(data, str) else data

    def is_in(self, text: str) -> bool:
        return self._secret in text

    def reveal(self, text: str) -> str:
        return self._stand_in.sub(lambda found: self._spellings.get(found[1], ""), text)

    def pieces(self, rendered: str) -> list[str | int]:
        """The template's control tokens as ids, and between them the text as it was sent."""
        return [
            self._controls[piece] if place % 2 else self.reveal(piece)
            for place, piece in enumerate(self._spelling.split(rendered))
        ]

    def _hide_text(self, text: str) -> str:
        secret = self._secret
        text = self._spelling.sub(lambda found: f"{secret}{self._controls[found[0]]}{secret}", text)
        # Whatever the template puts next, such as another message, could finish a spelling.
        trimmed = text.rstrip()
        if trimmed.endswith(self._beginnings):
            return trimmed + secret * 2 + text[len(trimmed) :]
        return text
