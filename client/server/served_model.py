"""A loaded model as the routes see it: a client's specs as its requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256

from deltafin.client.arrays import shared_length
from deltafin.client.model import Model
from deltafin.client.requests.builder import LEAST_BRANCH, Request
from deltafin.client.requests.spec import ContextError, RequestSpec, least
from deltafin.client.server.bodies import Body
from deltafin.client.server.errors import ApiError
from deltafin.client.server.limits import LONGEST_TOKENIZED
from deltafin.client.text.json_objects import ParameterError
from deltafin.tiers.errors import InputError, ModelError

MOST_WARNINGS = 100
ADVICE = "have the client ask for more, or serve with a lower --think-budget or --effort"


@dataclass(frozen=True)
class PreparedRequest:
    key: bytes
    """Equal for requests that ask for the same tokens, however they want them sent."""
    requests: Sequence[Request]
    """One for each choice of each prompt."""
    choices: int
    is_repeatable: bool
    """Whether it always gets the same answer, being greedy or seeded."""


class ServedModel:
    """Any thread may use it, since nothing here computes."""

    def __init__(self, model: Model, name: str, think_budget: int | None = None) -> None:
        self._think_budget = think_budget
        self.model, self.name, self.vocabulary = model, name, model.vocabulary
        self._warned: set[str] = set()
        if think_budget is not None and not model.info.thinks:
            self.warn(f"{name} does not think, so --think-budget has no effect.")

    def prepare(self, body: Body, specs: Sequence[RequestSpec]) -> PreparedRequest:
        choices = body.choices
        with _refusing(body):
            firsts = [self.model.prepare(self.fitted(spec), self.warn) for spec in specs]
        body.notes.extend(note for first in firsts for note in first.notes)
        spec, terms = specs[0], [(first.keys, first.options) for first in firsts]
        rest: tuple[object, ...]
        rest = spec.messages is None, choices, spec.penalties, spec.calls, spec.json_format
        rest += spec.context, spec.continues
        firsts = [replace(_with_branch(first, firsts), advice=ADVICE) for first in firsts]
        key = sha256(repr((terms, rest)).encode()).digest()
        requests = [_of_choice(first, choice) for first in firsts for choice in range(choices)]
        is_repeatable = not spec.options.temperature or spec.options.seed is not None
        return PreparedRequest(key, requests, choices, is_repeatable)

    def chat_prompt(self, body: Body, spec: RequestSpec) -> list[int]:
        """Only the ids, which may be more than the context holds."""
        with _refusing(body):
            return self.model.chat_prompt(self.fitted(spec), self.warn, LONGEST_TOKENIZED)

    def fitted(self, spec: RequestSpec) -> RequestSpec:
        """Clients send an effort whatever the model, where a program of one's own is refused."""
        if not self.model.info.thinks and spec.effort not in (None, "off"):
            self.warn("This model does not think, so a request's reasoning effort has no effect.")
            spec = replace(spec, effort=None)
        max_new = least(spec.options.max_new, self.model.settings.server_max_tokens or None)
        options = replace(spec.options, max_new=max_new)
        return replace(spec, options=options, most_thinking=self._think_budget)

    def warn(self, text: str) -> None:
        """Once for each text."""
        if text not in self._warned and len(self._warned) < MOST_WARNINGS:
            self._warned.add(text)
            self.model.observer.warn(text)


@contextmanager
def _refusing(body: Body) -> Iterator[None]:
    """A fault that names no field is put down to the body's messages or prompts."""
    try:
        yield
    except ParameterError:
        raise
    except (InputError, ModelError) as error:
        # Agents shorten their history when they see this code.
        code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
        raise ApiError(str(error), body.source, code) from error


def _with_branch(request: Request, together: Sequence[Request]) -> Request:
    """Where it parts from the nearest of the other prompts, such as a question's other choices."""
    others = (other.prompt for other in together if other is not request)
    # The last row that they share gives each its own next token's logprob.
    length = max((shared_length(request.prompt, other) for other in others), default=0) - 1
    if length < LEAST_BRANCH:
        return request
    return replace(request, branches=sorted({*request.branches, length}))


def _of_choice(request: Request, choice: int) -> Request:
    if (seed := request.options.seed) is None:
        return request
    return replace(request, options=replace(request.options, seed=seed + choice))
