"""What every chat format offers: a request turned into ids, and a reply turned back into parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from deltafin.client.text.tokenizers.base import Tokenizer

LEVELS = ("low", "medium", "high", "max")
OPENAI_EFFORTS = {"none": "off", "minimal": "low", "xhigh": "max"}
"""What stands in for each of OpenAI's levels that Deltafin lacks."""


@dataclass(frozen=True)
class ChatRequest:
    """OpenAI-style messages and options. Without an effort, the family's default holds."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    effort: str | None = None
    tool_choice: str | None = None
    response_format: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Delta:
    """What one step adds to a reply."""

    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for, with its arguments as JSON text."""

    name: str
    arguments: str


class ReplyParser(Protocol):
    """Sorts one reply into reasoning, text and tool calls. No reply makes it raise."""

    tool_calls: list[ToolCall]
    """Complete after `finish`."""

    @property
    def thinking(self) -> bool:
        """Whether the reply is still inside its reasoning."""

    def push(self, token: int) -> Delta:
        """Takes the next id, which is never the stop id."""

    def finish(self) -> Delta:
        """Ends the reply and gives whatever was held back."""

    def end_thinking(self) -> list[int]:
        """The ids to feed, and push like any others, to close the reasoning and start answering."""


class ChatFormat(Protocol):
    """How one family writes conversations."""

    @property
    def thinks(self) -> bool: ...

    @property
    def stop_ids(self) -> frozenset[int]:
        """Ids that end a reply, whether or not the model's config names them."""

    def nearest_effort(self, effort: str) -> str | None:
        """The level itself, or what stands in for one that the model lacks. None is its default."""

    def encode(self, request: ChatRequest) -> list[int]:
        """The prompt, up to where the model starts its reply."""

    def parser(self, request: ChatRequest) -> ReplyParser:
        """A fresh parser for the reply to this request."""


def fitted_effort(form: ChatFormat, effort: str | None, warn: Callable[[str], None]) -> str | None:
    """The level at which the model will think."""
    level = effort and form.nearest_effort(effort)
    if level != effort:
        warn(f"This model has no effort {effort}, so it thinks at {level or 'its only level'}.")
    return level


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
