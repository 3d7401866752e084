"""The bodies of /v1/chat/completions and /v1/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from deltafin.client.requests.openai_fields import ChatFields, ChatTool, PenaltyFields
from deltafin.client.requests.spec import MOST_LOGPROBS, RAW_MAX_NEW, Options, RequestSpec
from deltafin.client.server import limits
from deltafin.client.server.bodies import Body, Effort, Stop
from deltafin.client.server.openai.thinking_body import ThinkingBody
from deltafin.client.text.json_objects import BodyObject, ParameterError, unsupported
from deltafin.client.text.messages import SentMessage

Length = Annotated[int, Field(ge=-2)]
"""llama.cpp and LM Studio take a negative one for no limit."""
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
IdLists = Annotated[list[Ids], Field(fail_fast=True)]


class StreamOptions(BodyObject):
    include_usage: bool = False


class CompletionBody(Body, PenaltyFields):
    max_tokens: Length | None = None
    n_predict: Length | None = None
    return_progress: bool = False
    timings_per_token: bool = False
    n: int = Field(1, ge=1, le=limits.MOST_CHOICES)
    stop: Annotated[list[Stop], Field(max_length=limits.MOST_STOPS)] | Stop = Field([])
    stream_options: StreamOptions = StreamOptions()

    @property
    def choices(self) -> int:
        return self.n

    def most_tokens(self, own: int | None = None, usual: int | None = None) -> int | None:
        given = (each for each in (own, self.max_tokens, self.n_predict) if each is not None)
        most = next(given, usual)
        return None if most is None or most < 0 else most

    def options(self, max_new: int | None, logprobs: int | None) -> Options:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return replace(super().options(max_new, logprobs), stop=tuple(filter(None, stops)))


class TextBody(CompletionBody):
    prompt: str | Ids | Texts | IdLists = Field(examples=["Once"])
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    best_of: int | None = None

    source: ClassVar = "prompt"
    refused: ClassVar = Body.refused | {"suffix": "the model cannot fill a gap; leave it out."}
    flat: ClassVar = frozenset({"prompt"})

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def specs(self) -> list[RequestSpec]:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "answers are not ranked; ask for several with n.")
        if len(self.prompts) * self.n > limits.MOST_CHOICES:
            why = f"a request gets at most {limits.MOST_CHOICES} answers; send several requests."
            raise ParameterError("prompt", why)
        options = self.options(self.most_tokens(usual=RAW_MAX_NEW), self.logprobs)
        context = () if self.echo and self.logprobs is not None else None
        return [RequestSpec(options, self.penalties(), it, context=context) for it in self.prompts]


class ChatBody(CompletionBody, ThinkingBody, ChatFields):
    messages: list[SentMessage] = Field(min_length=1, max_length=limits.MOST_MESSAGES)
    max_completion_tokens: Length | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[ChatTool] = Field([], max_length=limits.MOST_TOOLS)
    modalities: list[Literal["text"]] = Field([])
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    source: ClassVar = "messages"
    refused: ClassVar = Body.refused | {
        "audio": "this server writes only text; leave it out.",
        "functions": "this older form is not read; use tools.",
        "function_call": "this older form is not read; use tool_choice.",
    }

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        if not (self.add_generation_prompt or self.continue_final_message):
            yield "add_generation_prompt without continue_final_message"
        yield from self.response_format.unknown("response_format")

    def specs(self) -> list[RequestSpec]:
        if "web_search_options" in (self.model_extra or {}):
            raise unsupported("web_search_options", "this server does not search; leave it out.")
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        spec = RequestSpec(
            self.options(self.most_tokens(self.max_completion_tokens), logprobs),
            self.penalties(),
            messages=[message.given() for message in self.messages],
            calls=self.calls(),
            json_format=self.response_format.format(),
            continues=self.continue_final_message,
        )
        return [self.with_thinking(spec)]

    def own_effort(self) -> Effort | None:
        return self.reasoning_effort
