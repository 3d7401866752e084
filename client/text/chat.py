"""What every chat format offers: a request turned into ids, and a reply turned back into parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from deltafin.client.text.grammar import ReplyShape
from deltafin.client.text.image_parts import PlacedImage
from deltafin.client.text.json_objects import ParameterError
from deltafin.tiers.errors import InputError

LEVELS = ("low", "medium", "high", "max")
ToolChoice = Literal["auto", "none", "required"]


def check_effort(effort: object) -> None:
    if effort not in (*LEVELS, "off", None):
        raise InputError(f"The effort cannot be {effort!r:.60}; use {', '.join(LEVELS)} or off.")


@dataclass(frozen=True)
class JsonFormat:
    """The reply's text must be JSON."""

    schema: dict[str, Any] | None
    """None for any object."""
    place: str = field(default="response_format", repr=False)
    """Of the schema in the request, for an error."""


@dataclass(frozen=True)
class ChatRequest:
    """What a prompt is written from. Without an effort, the family's default holds."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    effort: str | None = None
    tool_choice: ToolChoice = "auto"
    json_format: JsonFormat | None = None
    continues: bool = False
    """The last message is the assistant's, and the reply goes on from its text."""
    opens_reply: bool = True
    """The prompt ends with the beginning of the assistant's next message."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the model's template."""
    unlisted: Sequence[Mapping[str, Any]] = ()
    """Tools that may be called too, though only a message declares them."""
    is_guided: bool = False
    """A grammar decides what is a call, so none is recovered from faulty markup."""
    last_fault: ParameterError | None = None
    """What a dialect mended in the last message. It is raised if that is the user's new one."""
    note: Callable[[str], None] = lambda _: None
    """Hears what was mended in the history, perhaps more than once."""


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

    def finish(self, has_stopped: bool = True) -> Delta:
        """Ends the reply and gives whatever was held back. `has_stopped` is the model's doing."""

    def end_thinking(self) -> list[int]:
        """The ids to feed, and push like any others, to close the reasoning and start answering."""


class ChatFormat(Protocol):
    """How one family writes conversations."""

    @property
    def keeps_reasoning(self) -> bool:
        """Whether a prompt has the reasoning of past turns."""

    @property
    def has_one_system(self) -> bool:
        """Whether a later system message moves to the front, which changes a prompt's start."""

    @property
    def thinks(self) -> bool: ...

    @property
    def stop_ids(self) -> frozenset[int]:
        """Ids that end a reply, whether or not the model's config names them."""

    def nearest_effort(self, effort: str) -> str | None:
        """The level itself, or what stands in for one that the model lacks. None is its default."""

    def encode(self, request: ChatRequest) -> list[int]:
        """The prompt, up to where the model starts its reply."""

    def parser_maker(self, request: ChatRequest) -> Callable[[], ReplyParser]:
        """Reads the request's tools once. Each call of the result gives a fresh parser."""

    def grammar(self, shape: ReplyShape) -> str:
        """In llguidance's Lark, the replies of this shape that its parsers can read."""


@runtime_checkable
class ImageChat(Protocol):
    """A chat format that has a way to write images."""

    def images_in(self, request: ChatRequest, prompt: list[int]) -> list[PlacedImage]:
        """Where they stand in what `encode` gave, in order."""
