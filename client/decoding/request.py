"""A checked request for one reply. Any thread may make one, since nothing here computes."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol

from deltafin.client.arrays import shared_length
from deltafin.client.text.chat import ChatFormat, ChatRequest, RawParser, ReplyParser, fitted_effort
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.arrays import Array
    from deltafin.client.engine.engine import Engine

TEXT_BLOCK = 100_000
MOST_LOGPROBS = 20
RAW_MAX_NEW = 256


class ContextError(InputError):
    """The prompt leaves no room for an answer."""


class Guide(Protocol):
    """Has a say in each token of one reply. Drafts are checked after it, and cannot evade it."""

    def steer(self, logits: "Array") -> "Array":
        """The logits to choose from. Those given stay as they are."""

    def push(self, token: int) -> None:
        """Takes the next id, which is never the stop id."""


@dataclass(frozen=True)
class Options:
    """As `Model.chat` takes them."""

    max_new: int | None = None
    think_budget: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    routes: bool = False
    resume: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("max_new", "think_budget"):
            self._check(name, Integral, 0, math.inf, "a whole number from 0 up")
        self._check("seed", Integral, -math.inf, math.inf, "a whole number")
        self._check("logprobs", Integral, 0, MOST_LOGPROBS, f"from 0 to {MOST_LOGPROBS}")
        self._check("temperature", Real, 0, 1000, "from 0 to 1000", is_optional=False)
        self._check("top_p", Real, 0, 1, "from 0 to 1", is_optional=False)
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
class Request:
    prompt: list[int]
    parser: Callable[[], ReplyParser]
    options: Options
    """Its `max_new` is set, and within the context."""
    branches: Sequence[int] = ()
    """The lengths of the prompt at which other requests are likely to part from it, ascending."""
    is_one_off: bool = False
    """Whether nobody will continue it, so that only its first branch is worth saving."""
    guides: Sequence[Callable[[], Guide]] = ()


def chat_request(engine: "Engine", chat: ChatRequest, options: Options) -> Request:
    if chat.effort is None and engine.chat.thinks:
        chat = replace(chat, effort=engine.store.settings.effort)
    chat = replace(chat, effort=fitted_effort(engine.chat, chat.effort, engine.observer.warn))
    if options.think_budget is not None and (chat.effort == "off" or not engine.chat.thinks):
        engine.observer.warn("There is no thinking, so the thinking budget has no effect.")
    refuse_if_far_too_long(engine, _texts(chat.messages))
    prompt = engine.chat.encode(chat)
    options = _fitted(engine, prompt, options)
    branches = _branches(engine.chat, chat, prompt)
    return Request(prompt, lambda: engine.chat.parser(chat), options, branches)


def text_request(engine: "Engine", prompt: str | Sequence[int], options: Options) -> Request:
    if isinstance(prompt, str):
        refuse_if_far_too_long(engine, [prompt])
        prompt = engine.tokenizer.encode(prompt)
    ids = _ids(prompt, "The prompt must be text or a list of token ids.")
    return Request(ids, lambda: RawParser(engine.tokenizer), _fitted(engine, ids, options))


def _branches(form: ChatFormat, chat: ChatRequest, prompt: list[int]) -> list[int]:
    """Where the prompt would differ with another first, or another last, user message."""
    roles = [message["role"] for message in chat.messages]
    users = [place for place, role in enumerate(roles) if role == "user"]
    found = set()
    for place in {*users[:1], *users[-1:]}:
        messages = [*chat.messages[:place], {"role": "user", "content": ""}]
        # A template may refuse the made-up conversation, which costs only the branch.
        with contextlib.suppress(InputError):
            found.add(shared_length(prompt, form.encode(replace(chat, messages=messages))))
    return sorted(length for length in found if 0 < length < len(prompt))


def _fitted(engine: "Engine", prompt: list[int], options: Options) -> Options:
    network, resume = engine.network, _ids(options.resume, "resume must be a list of token ids.")
    if not prompt:
        raise InputError("The prompt is empty: give some text.")
    for name, ids in (("The prompt", prompt), ("The answer to resume", resume)):
        if ids and not 0 <= min(ids) <= max(ids) < network.vocabulary:
            raise InputError(f"{name} has an id outside the model's {network.vocabulary:,}.")
    room = network.context - len(prompt)
    if room < 1:
        raise ContextError(
            f"The prompt has {len(prompt):,} tokens, and the model's context is "
            f"{network.context:,}: shorten it."
        )
    if not options.temperature and (options.top_p != 1 or options.seed is not None):
        engine.observer.warn("Without a temperature, top-p and the seed have no effect.")
    max_new = room if options.max_new is None else min(options.max_new, room)
    return replace(options, max_new=max_new, resume=resume)


def _ids(given: Iterable[int], complaint: str) -> list[int]:
    try:
        if isinstance(given, bytes | bytearray | Mapping):
            raise TypeError
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise InputError(complaint) from error


def _texts(messages: object) -> Iterator[str]:
    """The messages' plain contents. The chat format refuses what is malformed."""
    for message in messages if isinstance(messages, Sequence) else ():
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
            yield content


def refuse_if_far_too_long(engine: "Engine", texts: Iterable[str]) -> None:
    """Tokenizing takes a hundred times a text's size in memory, so a huge one goes in blocks."""
    texts, context, tokens = list(texts), engine.network.context, 0
    if sum(map(len, texts)) <= max(context, TEXT_BLOCK):
        return
    for text in texts:
        for start in range(0, len(text), TEXT_BLOCK):
            tokens += len(engine.tokenizer.encode(text[start : start + TEXT_BLOCK]))
            # The margin is for the tokens that the cuts add.
            if tokens > context + context // 100:
                raise ContextError(
                    f"The prompt is longer than the model's context of {context:,} tokens: "
                    "shorten it."
                )
