"""Follows a reply's words, to tell a call that is made from one that is only shown."""

import re

_FENCE = re.compile(r"\s*(?:[-*>]\s+|\d+\.\s+)?(`{3,}(?!.*`)|~{3,}(?=\w*\s*$))")
_TICKS = re.compile(r"`+")
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?。]$")


class Prose:
    def __init__(self) -> None:
        self._line = self._fence = ""
        self._braces = 0

    def add(self, text: str) -> None:
        self._braces = max(0, self._braces + text.count("{") - text.count("}"))
        first, *others = text.split("\n")
        self._line += first
        for line in others:
            self._fence, self._line = self._fence_after_line(), line

    @property
    def is_quoting(self) -> bool:
        """In a code fence or a code span."""
        return bool(self._fence_after_line() or (not self._fence and self._open_ticks()))

    @property
    def is_at_break(self) -> bool:
        """Where a line starts or a sentence has ended, and not within other JSON."""
        has_ended = _SENTENCE_END.search(self._line.rstrip()[-4:])
        return not self._braces and bool(has_ended or "   ".startswith(self._line))

    def _open_ticks(self) -> str:
        ticks = ""
        for run in _TICKS.findall(self._line):
            ticks = "" if run == ticks else ticks or run
        return ticks

    def _fence_after_line(self) -> str:
        # Models also open a fence after words, and close it beside code or before words.
        if fence := self._fence:
            line = self._line.strip()
            return "" if line.endswith(fence) or line.startswith(f"{fence} ") else fence
        if found := _FENCE.match(self._line):
            return found[1]
        return ticks if len(ticks := self._open_ticks()) >= 3 else ""
