"""The bodies of /v1/chat/completions and /v1/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from deltafin.client.decoding.request import MOST_LOGPROBS, RAW_MAX_NEW
from deltafin.client.server import limits
from deltafin.client.server.bodies import (
    Body,
    BodyObject,
    Content,
    Effort,
    Name,
    Schema,
    text_parts,
)
from deltafin.client.server.errors import invalid, unsupported
from deltafin.client.server.question import Calls, Format, Leaning, Question, Tool

Stop = Annotated[str, Field(max_length=limits.LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
IdLists = Annotated[list[Ids], Field(fail_fast=True)]


class StreamOptions(BodyObject):
    include_usage: bool = False


class CompletionBody(Body):
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=limits.MOST_CHOICES)
    stop: Annotated[list[Stop], Field(max_length=limits.MOST_STOPS)] | Stop = Field([])
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    stream_options: StreamOptions = StreamOptions()

    def _question(self, place: str) -> Question:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Question(
            place,
            max_new=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stop=[stop for stop in stops if stop],
            leaning=Leaning(self.presence_penalty, self.frequency_penalty, self.logit_bias),
            choices=self.n,
        )


class TextBody(CompletionBody):
    prompt: str | Ids | Texts | IdLists = Field(examples=["Once"])
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    best_of: int | None = None

    refused: ClassVar = Body.refused | {"suffix": "the model cannot fill a gap; leave it out."}
    flat: ClassVar = frozenset({"prompt"})

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def question(self) -> Question:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "answers are not ranked; ask for several with n.")
        if self.echo and self.logprobs is not None:
            raise unsupported(
                "echo", "a prompt's tokens get no logprobs; leave out one of the two."
            )
        if len(self.prompts) * self.n > limits.MOST_CHOICES:
            why = f"a request gets at most {limits.MOST_CHOICES} answers; send several requests."
            raise invalid("prompt", why)
        return replace(
            self._question("prompt"),
            prompts=self.prompts,
            logprobs=self.logprobs,
            max_new=self.max_tokens or RAW_MAX_NEW,
        )


class Called(BodyObject):
    name: Name
    arguments: str | dict[str, Any] = ""


class MessageCall(BodyObject):
    id: str | None = None
    function: Called


class ChatMessage(BodyObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageCall] = Field([])
    tool_call_id: str | None = None

    def plain(self, place: str) -> dict[str, Any]:
        for name, why in (("audio", "send text"), ("function_call", "use tool_calls")):
            if (self.model_extra or {}).get(name):
                raise unsupported(f"{place}.{name}", f"it cannot be read; {why}.")
        return self.given() | {"content": text_parts(self.content, f"{place}.content")}


class Function(BodyObject):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self, place: str) -> Tool:
        shown = self.model_dump(include={"name", "description", "parameters"}, exclude_unset=True)
        return Tool(shown, self.strict, f"{place}.parameters")


class ChatTool(BodyObject):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(BodyObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class AllowedChoice(BodyObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ResponseFormat(BodyObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def format(self) -> Format | None:
        if self.type != "json_schema":
            return None if self.type == "text" else Format(None, "response_format")
        if not self.json_schema:
            raise invalid("response_format.json_schema", "it is missing; send it, with a schema.")
        return Format(self.json_schema.schema_, "response_format.json_schema.schema")


class ChatBody(CompletionBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[ChatTool] = Field([], max_length=limits.MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    modalities: list[Literal["text"]] = Field([])

    refused: ClassVar = Body.refused | {
        "audio": "this server writes only text; leave it out.",
        "functions": "this older form is not read; use tools.",
        "function_call": "this older form is not read; use tool_choice.",
    }

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        yield from self.response_format.unknown("response_format")

    def question(self) -> Question:
        if "web_search_options" in (self.model_extra or {}):
            raise unsupported("web_search_options", "this server does not search; leave it out.")
        return replace(
            self._question("messages"),
            messages=[each.plain(f"messages[{n}]") for n, each in enumerate(self.messages)],
            calls=self._calls(),
            format=self.response_format.format(),
            effort=self.reasoning_effort,
            max_new=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )

    def _calls(self) -> Calls:
        tools = [each.function.tool(f"tools[{n}].function") for n, each in enumerate(self.tools)]
        choice, is_parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return Calls(tools, choice, None, is_parallel)
        if isinstance(choice, ChatTool):
            return Calls(tools, "required", [choice.function.name], is_parallel=False)
        names = [each.function.name for each in choice.allowed_tools.tools]
        return Calls(tools, choice.allowed_tools.mode, names, is_parallel)
