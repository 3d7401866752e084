"""Follows a reply's words, to tell a call that is made from one that is only shown."""

import re

_FENCE = re.compile(r"\s*(?:[-*>]\s+|\d+\.\s+)?(`{3,}(?!.*`)|~{3,})")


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
        """In a code fence, or just after the backtick that opens a span."""
        is_in_span = self._line.endswith("`") and self._line.count("`") % 2 and not self._fence
        return bool(is_in_span or self._fence_after_line())

    @property
    def is_at_break(self) -> bool:
        """Where a line starts or a sentence has ended, and not within other JSON."""
        line = self._line
        return not self._braces and (
            line.rstrip().endswith((".", "!", "?", "。")) or "   ".startswith(line)
        )

    def _fence_after_line(self) -> str:
        if self._fence:
            line = self._line.strip()
            # Models also close a fence at the end of its last line of code.
            return "" if line.endswith(self._fence) else self._fence
        return found[1] if (found := _FENCE.match(self._line)) else ""
