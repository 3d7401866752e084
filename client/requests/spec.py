"""One request, in the same shape whether the library, a batch or the server makes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from deltafin.client.requests.thinking import Thinking
from deltafin.client.text.chat import JsonFormat, ToolChoice
from deltafin.client.text.json_objects import ParameterError
from deltafin.tiers.errors import InputError

MOST_LOGPROBS = 20
RAW_MAX_NEW = 256


class ContextError(InputError):
    """The prompt leaves no room for an answer. Agents look for these words, and then shorten it."""

    def __init__(self, tokens: int, context: int, is_counted: bool = True, rows: int = 0) -> None:
        """`rows` are those of its images."""
        other = f", or send smaller images, which now take {rows}" if rows else ""
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, the prompt has "
            f"{'' if is_counted else 'at least '}{tokens} tokens: shorten it{other}."
        )
        self.tokens, self.context = tokens, context


@dataclass(frozen=True)
class Options:
    """How to decode, as `Model.chat` takes it."""

    max_new: int | None = None
    think_budget: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    routes: bool = False
    resume: Sequence[int] = ()
    top_k: int = 0
    """0 and -1 are no limit."""
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name in ("max_new", "think_budget"):
            self._check(name, Integral, 0, math.inf, "a whole number from 0 up")
        self._check("seed", Integral, -math.inf, math.inf, "a whole number")
        self._check("logprobs", Integral, 0, MOST_LOGPROBS, f"from 0 to {MOST_LOGPROBS}")
        self._check("temperature", Real, 0, 1000, "from 0 to 1000", is_optional=False)
        self._check("top_p", Real, 0, 1, "from 0 to 1", is_optional=False)
        self._check("min_p", Real, 0, 1, "from 0 to 1", is_optional=False)
        self._check("top_k", Integral, -1, math.inf, "a whole number from 0 up", is_optional=False)
        is_listed = isinstance(self.stop, str | list | tuple | None)
        if not is_listed or not all(isinstance(text, str) and text for text in self.stops):
            raise InputError("stop must be a text or a list of texts, none of them empty.")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    def _check(
        self, name: str, kind: type, least: float, most: float, what: str, is_optional: bool = True
    ) -> None:
        value = getattr(self, name)
        if value is None and is_optional:
            return
        number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
        if not least <= number <= most:
            raise InputError(f"{name} must be {what}, not {value!r:.40}.")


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
    choice: ToolChoice = "auto"
    only: Sequence[str] | None = None
    is_parallel: bool = True

    def check(self) -> None:
        names = {tool.name for tool in self.tools}
        if stray := next((name for name in self.only or () if name not in names), None):
            raise ParameterError("tool_choice", f"no tool is named {stray!r:.80}; declare it.")
        if self.choice == "required" and not self.allowed:
            raise ParameterError("tool_choice", "a call is required, so declare a tool.")

    @property
    def allowed(self) -> list[Tool]:
        tools = () if self.choice == "none" else self.tools
        return [tool for tool in tools if self.only is None or tool.name in self.only]

    @property
    def needs_grammar(self) -> bool:
        is_narrowed = self.choice == "required" or self.only is not None
        return bool(self.allowed) and (is_narrowed or any(tool.is_strict for tool in self.allowed))


@dataclass(frozen=True)
class Penalties:
    """What is added to the logits before a token is chosen."""

    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    repetition: float = 1.0
    """Divides the positive logits of tokens that have occurred, and multiplies negative ones."""
    window: int | None = None
    """How far back those count, the prompt included."""


@dataclass(frozen=True)
class RequestSpec:
    """A chat if it has `messages`, and otherwise a `prompt` to continue."""

    options: Options
    penalties: Penalties = field(default_factory=Penalties)
    prompt: str | Sequence[int] = ()
    messages: Sequence[Mapping[str, Any]] | None = None
    effort: str | None = None
    json_format: JsonFormat | None = None
    calls: Calls = Calls()
    raw_tools: Sequence[Mapping[str, Any]] | None = None
    """Tools of any shape, which the prompt shows as they are, in place of those in `calls`."""
    is_thinking_wanted: bool = False
    """Without an effort, it thinks even where the setting is off."""
    most_thinking: int | None = None
    """The server's limit on the thinking budget, which holds only if the request thinks."""
    continues: bool = False
    """The reply goes on from the last message."""
    opens_reply: bool = True
    """Without it, the prompt ends with its last message, and is good only for counting."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    last_fault: ParameterError | None = None
    """What a dialect mended in the last message. It is raised if that is the user's new one."""
    keeps_order: bool = False
    """A later system message stays in its place, if need be as the user's."""
    joins_texts: bool = False
    """The sentence for an image that is left out becomes a paragraph of the text around it."""
    context: str | Sequence[int] | None = None
    """If it is given, the tokens of `prompt` come after it, and are scored."""

    def thinking(self, wish: Thinking) -> "RequestSpec":
        budget = None if wish.effort == "off" else wish.budget
        options = replace(self.options, think_budget=budget)
        return replace(
            self, options=options, effort=wish.effort, is_thinking_wanted=bool(wish.is_on)
        )


def least(*limits: int | None) -> int | None:
    """None is no limit."""
    return min((limit for limit in limits if limit is not None), default=None)
