"""Takes tool calls out of a reply's text and reasoning, as they come.

A call in the family's own notation counts unless it is quoted as code and more follows. Any other
counts only if it is not quoted, the model stopped by itself right after it, and it is a whole call
of an offered tool.
"""

from deltafin.client.text.calls.blocks import CallBlock
from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.prose import Prose
from deltafin.client.text.calls.syntax import (
    OPENING,
    CutShortError,
    Notation,
    WrittenCalls,
    read_calls,
)
from deltafin.client.text.chat import Delta, ReplyParser, ToolCall

SHORT_TEXT = 512
"""A longer one that is held is read again only when it has grown by an eighth, to save time."""


class CallReader:
    """Holds text back only while it could still be a call."""

    def __init__(
        self,
        tools: OfferedTools,
        notation: Notation,
        keeps_blank: bool,
        block: CallBlock | None = None,
    ) -> None:
        """Without `keeps_blank`, blank space before a call belongs to the call."""
        self.calls: list[ToolCall] = []
        self._tools, self._notation, self._keeps_blank = tools, notation, keeps_blank
        self._block, self._opening = block, block.opening if block else OPENING
        self._prose = Prose()
        self._held = self._blank = self._out = ""
        self._read_length = 0

    def feed(self, text: str) -> str:
        self._held += text
        if self._read_length > SHORT_TEXT and len(self._held) < self._read_length * 9 / 8:
            return ""
        return self._scan(is_last=False, has_stopped=False)

    def finish(self, has_stopped: bool) -> str:
        text = self._scan(is_last=True, has_stopped=has_stopped)
        blank, self._blank = self._blank, ""
        return text + blank

    def _scan(self, is_last: bool, has_stopped: bool) -> str:
        while (found := self._opening.search(self._held, partial=not is_last)) and found[0]:
            self._release(found.start())
            is_marked = found[0].startswith("<") or (
                self._block and self._block.start.startswith(found[0])
            )
            if not (is_marked or self._may_start_bare):
                self._release(1)
            elif found.partial or not self._take_calls(is_last, has_stopped):
                break
        else:
            self._release(len(self._held))
        out, self._out, self._read_length = self._out, "", len(self._held)
        return out

    @property
    def _may_start_bare(self) -> bool:
        return self._prose.is_at_break and not self._prose.is_quoting

    def _take_calls(self, is_last: bool, has_stopped: bool) -> bool:
        """Settles the calls that follow each other at the start, unless more may come."""
        run, end, is_cut = list[WrittenCalls](), 0, False
        try:
            while written := self._read(end, is_last):
                run.append(written)
                end = written.end
        except CutShortError:
            if not is_last:
                return False
            is_cut = True
        is_at_end = is_last and not self._held[end:].strip()
        is_final, is_quoted = has_stopped and is_at_end, self._prose.is_quoting
        is_placed = self._may_start_bare if self._held.startswith("<function") else not is_quoted
        faulty = [call for it in run if not it.faultless_in & self._notation for call in it.calls]
        recovers = is_final and is_placed and all(map(self._tools.is_meant, faulty))
        # A fence that is never closed is more likely a slip than a quotation.
        own = self._notation if is_final or not is_quoted else Notation.NONE
        start, is_call = 0, False
        for written in run:
            if is_call := recovers or bool(written.faultless_in & own):
                self.calls += written.calls
                self._held, self._blank = self._held[written.end - start :], ""
            else:
                self._release(written.end - start)
            start = written.end
        if is_call and is_at_end:
            self._held = ""
        elif is_cut:
            self._release(len(self._held))  # What its arguments quote is no call either.
        elif not run:
            self._release(1)
        return True

    def _read(self, start: int, is_last: bool) -> WrittenCalls | None:
        given = self._held, start, self._tools, is_last
        return (self._block and self._block.read(*given)) or read_calls(*given)

    def _release(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        self._prose.add(text)
        words = text if self._keeps_blank else text.rstrip()
        if words:
            self._out, self._blank = self._out + self._blank + words, ""
        self._blank += text[len(words) :]


class CallingParser:
    """A family's parser, with the calls that its text and reasoning hold."""

    def __init__(
        self, inner: ReplyParser, tools: OfferedTools, notation: Notation, block: CallBlock | None
    ) -> None:
        self.tool_calls: list[ToolCall] = []
        self._inner, self._tools = inner, tools
        self._text = CallReader(
            tools, notation, notation in (Notation.NONE, Notation.MARKED), block
        )
        self._reasoning = CallReader(tools, Notation.NONE, keeps_blank=False, block=block)

    @property
    def thinking(self) -> bool:
        return self._inner.thinking

    def push(self, token: int) -> Delta:
        return self._read(self._inner.push(token))

    def finish(self, has_stopped: bool = True) -> Delta:
        last = self._read(self._inner.finish(has_stopped))
        may_recover = has_stopped and not self._inner.tool_calls
        reasoning = self._reasoning.finish(may_recover)
        text = self._text.finish(may_recover)
        calls = [*self._reasoning.calls, *self._text.calls, *self._inner.tool_calls]
        self.tool_calls = list(map(self._tools.fitted, calls))
        return Delta(last.text + text, last.reasoning + reasoning)

    def end_thinking(self) -> list[int]:
        return self._inner.end_thinking()

    def _read(self, delta: Delta) -> Delta:
        reasoning = self._reasoning.feed(delta.reasoning)
        if delta.text:  # An answer follows, so no call in the reasoning ends the reply.
            reasoning += self._reasoning.finish(has_stopped=False)
        return Delta(self._text.feed(delta.text), reasoning)


def with_calls(
    parser: ReplyParser, tools: OfferedTools, notation: Notation, block: CallBlock | None = None
) -> ReplyParser:
    return CallingParser(parser, tools, notation, block) if tools else parser
