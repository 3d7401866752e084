"""Parts a reply's reasoning from its answer, by the markers that stand around it."""

from dataclasses import dataclass

from deltafin.client.text.chat import Delta, ReplyParser, ToolCall
from deltafin.client.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class ThinkMarkers:
    opening: str
    closing: str
    padding: tuple[str, str, str, str] = ("", "\n", "\n", "\n\n")
    """The blank space before and after the opening, and before and after the closing."""

    @property
    def beginning(self) -> str:
        return self.opening.join(self.padding[:2])

    @property
    def ending(self) -> str:
        return self.closing.join(self.padding[2:])

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_closed_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


class ReasoningParser:
    """Reasoning, without the line ends that pad it, and then the answer.

    A marker that has a token of its own counts only as that token.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        markers: ThinkMarkers,
        answer: ReplyParser,
        is_open: bool,
        is_expected: bool = True,
    ) -> None:
        """If reasoning is not expected, the reply may still open it."""
        self.tool_calls: list[ToolCall] = []
        self._tokenizer, self._markers, self._answer = tokenizer, markers, answer
        self._stream = tokenizer.stream()
        self._opening, self._closing = map(tokenizer.added.get, (markers.opening, markers.closing))
        self._is_open, self._is_expected, self._is_answering = is_open, is_expected, False
        self._first, self._first_text = list[int](), ""
        """What may yet turn out to be the opening."""
        self._has_begun = False
        """Whether the present part has had more than line ends."""
        self._held = ""

    @property
    def thinking(self) -> bool:
        return not self._is_answering and (self._is_open or self._is_expected)

    def push(self, token: int) -> Delta:
        if self._is_answering:
            return Delta(self._trimmed(self._answer.push(token).text))
        if not self._is_open:
            return self._await_opening(token)
        if token != self._closing:
            return self._reason(self._stream.push(token))
        last = self._reason(self._stream.flush())
        self._is_answering, self._has_begun = True, False
        return last

    def finish(self, has_stopped: bool = True) -> Delta:
        if self._is_open and not self._is_answering:
            last = self._reason(self._stream.flush())
            return Delta(last.text, last.reasoning + self._held.rstrip("\n"))
        text = self._as_answer() if self._first else ""
        return Delta(text + self._trimmed(self._answer.finish().text))

    def end_thinking(self) -> list[int]:
        if not self.thinking:
            return []
        text, written = self._markers.ending, self._first_text.lstrip()
        if not self._is_open:
            beginning = self._markers.beginning
            text = (beginning.lstrip().removeprefix(written) if self._first else beginning) + text
        return self._tokenizer.encode_markup(text)

    def _await_opening(self, token: int) -> Delta:
        opening = self._markers.opening
        self._first.append(token)
        self._first_text += self._stream.push(token)
        written = self._first_text.lstrip()
        if token == self._opening or (self._opening is None and written.startswith(opening)):
            self._is_open, self._first = True, []
            return self._reason(written[len(opening) :])
        if self._opening is None:
            may_open = opening.startswith(written)
        else:
            may_open = bool(self._markers.padding[0]) and not written
        return Delta() if may_open else Delta(self._as_answer())

    def _as_answer(self) -> str:
        first, self._first, self._is_answering = self._first, [], True
        return self._trimmed("".join(self._answer.push(token).text for token in first))

    def _reason(self, text: str) -> Delta:
        text, closing = self._held + self._trimmed(text), self._markers.closing
        end = len(text)
        if self._closing is None:
            reasoning, is_closed, answer = text.partition(closing)
            if is_closed:
                self._is_answering, self._has_begun, self._held = True, False, ""
                return Delta(self._trimmed(answer), reasoning.rstrip("\n"))
            end -= max(n for n in range(len(closing)) if text.endswith(closing[:n]))
        kept = text[:end].rstrip("\n")
        self._held = text[len(kept) :]
        return Delta(reasoning=kept)

    def _trimmed(self, text: str) -> str:
        text = text if self._has_begun else text.lstrip("\n")
        self._has_begun |= bool(text)
        return text


HEADED = "<|start|>assistant", "<|message|>", "<|eom|>"
"""A reply of several messages, as Muse Spark writes: each has a header, a body and an end."""
TO_SELF, TO_USER = f" to=self{HEADED[1]}", f" to=user{HEADED[1]}"


class HeadedParser:
    """The messages that the model addresses to itself are its reasoning."""

    def __init__(self, tokenizer: Tokenizer, is_in_header: bool, may_call: bool) -> None:
        self.tool_calls: list[ToolCall] = []
        self.thinking, self._may_call = is_in_header, may_call
        self._tokenizer, self._stream = tokenizer, tokenizer.stream(has_begun=True)
        self._body, self._end = (tokenizer.added[marker] for marker in HEADED[1:])
        self._header = "" if is_in_header else None

    def push(self, token: int) -> Delta:
        if self._header is not None:
            self._header += self._stream.push(token)
            if token == self._body:
                self.thinking, self._header = self._header.endswith(TO_SELF.lstrip()), None
            return Delta()
        if token == self._end:
            self._header = ""
            return self._sorted(self._stream.flush())
        return self._sorted(self._stream.push(token))

    def finish(self, has_stopped: bool = True) -> Delta:
        return self._sorted(self._stream.flush()) if self._header is None else Delta()

    def end_thinking(self) -> list[int]:
        """Nothing within a header, whose message may be the answer."""
        if not self.thinking or self._header is not None:
            return []
        return self._tokenizer.encode_markup(HEADED[2] + HEADED[0] + TO_USER * (not self._may_call))

    def _sorted(self, text: str) -> Delta:
        return Delta(reasoning=text) if self.thinking else Delta(text)
