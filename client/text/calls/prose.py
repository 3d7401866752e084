"""Follows a reply's words, to tell a call that is made from one that is only shown."""

import re

EDGE = 256
"""So much is kept of a line's start and of its end, since every marker in it asks about them."""

_TILDES = re.compile(r"\s*(?:[-*>]\s+|\d+\.\s+)?(~{3,})\w*\s*")
_RUNS = re.compile(r"(`+)|[^`]+")
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?。]$")


class _LineSoFar:
    def __init__(self) -> None:
        self.start = ""
        self.end = ""
        """Without the blank space after it."""
        self._last = ""
        self._opened = self._run = 0

    def add(self, text: str) -> None:
        self.start += text[: EDGE - len(self.start)]
        if words := text.rstrip():
            self.end = (self._last + words)[-EDGE:]
        self._last = (self._last + text)[-EDGE:]
        for ticks in _RUNS.findall(text):
            if ticks:
                self._run += len(ticks)
            else:
                self._opened, self._run = self.open_ticks, 0

    @property
    def open_ticks(self) -> int:
        """How many backticks began the code span in which it ends."""
        return 0 if self._run == self._opened else self._opened or self._run


class Prose:
    def __init__(self) -> None:
        self._line, self._fence = _LineSoFar(), ""
        self._braces = 0

    def add(self, text: str) -> None:
        self._braces = max(0, self._braces + text.count("{") - text.count("}"))
        first, *others = text.split("\n")
        self._line.add(first)
        for line in others:
            self._fence, self._line = self._fence_after_line(), _LineSoFar()
            self._line.add(line)

    @property
    def is_quoting(self) -> bool:
        """In a code fence or a code span."""
        return bool(self._fence_after_line() or (not self._fence and self._line.open_ticks))

    @property
    def is_at_break(self) -> bool:
        """Where a line starts or a sentence has ended, and not within other JSON."""
        has_ended = _SENTENCE_END.search(self._line.end[-4:])
        return not self._braces and bool(has_ended or "   ".startswith(self._line.start))

    def _fence_after_line(self) -> str:
        # Models also open a fence after words, and close it beside code or before words.
        line = self._line
        if fence := self._fence:
            is_closed = line.end.endswith(fence) or line.start.lstrip().startswith(f"{fence} ")
            return "" if is_closed else fence
        if len(line.start) < EDGE and (found := _TILDES.fullmatch(line.start)):
            return found[1]
        return "`" * min(line.open_ticks, EDGE) if line.open_ticks >= 3 else ""
