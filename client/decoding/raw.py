"""The parser of a raw continuation, in which everything is text."""

from deltafin.client.text.chat import Delta, ToolCall
from deltafin.client.text.tokenizer import Tokenizer


class RawParser:
    thinking = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tool_calls: list[ToolCall] = []
        self._stream = tokenizer.stream()

    def push(self, token: int) -> Delta:
        return Delta(self._stream.push(token))

    def finish(self) -> Delta:
        return Delta(self._stream.flush())

    def end_thinking(self) -> list[int]:
        return []
