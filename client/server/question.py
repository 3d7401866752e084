"""What a client asks for, in one shape whichever route it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deltafin.client.server.errors import invalid


@dataclass(frozen=True)
class Tool:
    function: dict[str, Any]
    """As the model is shown it: a name, and perhaps a description and parameters."""
    is_strict: bool
    place: str = field(repr=False)
    """Of its parameters in the request, for an error."""

    @property
    def name(self) -> str:
        return str(self.function["name"])


@dataclass(frozen=True)
class Calls:
    """What the reply may call."""

    tools: Sequence[Tool] = ()
    choice: str = "auto"
    """`auto`, `none` or `required`."""
    only: Sequence[str] | None = None
    is_parallel: bool = True

    def __post_init__(self) -> None:
        names = {tool.name for tool in self.tools}
        if stray := next((name for name in self.only or () if name not in names), None):
            raise invalid("tool_choice", f"no tool is named {stray!r:.80}; declare it in tools.")
        if self.choice == "required" and not self.allowed:
            raise invalid("tool_choice", "a call is required, but there is no tool; declare one.")

    @property
    def allowed(self) -> list[Tool]:
        tools = () if self.choice == "none" else self.tools
        return [tool for tool in tools if self.only is None or tool.name in self.only]

    @property
    def needs_grammar(self) -> bool:
        is_narrowed = self.choice == "required" or self.only is not None
        return bool(self.allowed) and (is_narrowed or any(tool.is_strict for tool in self.allowed))


@dataclass(frozen=True)
class Format:
    """The text must be JSON."""

    schema: dict[str, Any] | None
    """None for any object."""
    place: str = field(repr=False)


@dataclass(frozen=True)
class Leaning:
    """OpenAI's changes to the logits."""

    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.presence or self.frequency or self.bias)


@dataclass(frozen=True)
class Question:
    place: str
    """The field that holds the messages or the prompts."""
    messages: Sequence[Mapping[str, Any]] = ()
    prompts: Sequence[str | Sequence[int]] = ()
    calls: Calls = Calls()
    format: Format | None = None
    effort: str | None = None
    """In OpenAI's words."""
    max_new: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    leaning: Leaning = field(default_factory=Leaning)
    choices: int = 1
    """For each prompt."""
