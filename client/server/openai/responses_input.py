"""The body of /v1/responses, whose items and tools become those of a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from deltafin.client.requests.openai_fields import Function, Schema
from deltafin.client.requests.spec import MOST_LOGPROBS, Calls, RequestSpec, Tool
from deltafin.client.server.bodies import Body, Effort
from deltafin.client.server.limits import MOST_MESSAGES, MOST_TOOLS
from deltafin.client.server.openai.thinking_body import ThinkingBody
from deltafin.client.text.chat import JsonFormat, ToolChoice
from deltafin.client.text.image_parts import IMAGES, sent_part
from deltafin.client.text.json_objects import BodyObject, Name, ParameterError, unsupported
from deltafin.client.text.mending import THOUGHTS, Note
from deltafin.client.text.messages import Content, ToolResult, first_fault, text_of

_STATELESS = "this server stores nothing; send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Declared(NamedTuple):
    """A tool as the client knows it. The model knows only functions, in one flat list."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class Item(BodyObject):
    type: str = Field("message", examples=["message"])
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = Field([])
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""
    input: Any = ""
    output: ToolResult = Field([])


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesTool(BodyObject):
    type: str = Field("function", examples=["function"])
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = Field({})
    tools: list["ResponsesTool"] = Field([], max_length=MOST_TOOLS)
    external_web_access: bool = True

    @property
    def is_offline_search(self) -> bool:
        """Codex offers it unasked. It reaches only the server's own index, and ours is empty."""
        return self.type == "web_search" and not self.external_web_access

    def flattened(self, place: str, space: str | None = None) -> Iterator[tuple[Declared, Tool]]:
        if self.is_offline_search:
            return
        if self.type not in ("function", "custom", "namespace"):
            why = f"this server runs no tools, such as {self.type!r:.40}; offer only functions."
            raise unsupported(f"{place}.type", why)
        if not self.name:
            raise ParameterError(f"{place}.name", "it is missing; name the tool.")
        declared = Declared(self.name, space, self.type == "custom")
        if self.type == "namespace":
            for index, tool in enumerate(self.tools):
                yield from tool.flattened(f"{place}.tools[{index}]", declared.flat)
            return
        fields = self.model_dump(include={"description", "parameters", "strict"}, exclude_none=True)
        if declared.is_custom:
            fields["parameters"] = _FREE_TEXT
            if grammar := self.format.get("definition"):
                fields["description"] = f"{self.description or ''}\nThe input's grammar:\n{grammar}"
        yield declared, Function.model_construct(name=declared.flat, **fields).tool(place)


class NamedChoice(BodyObject):
    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None

    @property
    def flat(self) -> str:
        return Declared(self.name, self.namespace).flat


class AllowedChoices(BodyObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice]


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(BodyObject):
    format: TextFormat = TextFormat()


class Reasoning(BodyObject):
    effort: Effort | None = None


class ResponsesBody(ThinkingBody):
    input: Annotated[
        list[Item],
        Field(max_length=MOST_MESSAGES),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: list[ResponsesTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice | NamedChoice | AllowedChoices = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    metadata: dict[str, str] = Field({})

    source: ClassVar = "input"
    refused: ClassVar = Body.refused | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
        "background": "this server stores nothing; hang up instead, and send the request again.",
    }

    def declared(self) -> list[tuple[Declared, Tool]]:
        return [pair for n, tool in enumerate(self.tools) for pair in tool.flattened(f"tools[{n}]")]

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        yield from ("web_search" for tool in self.tools if tool.is_offline_search)
        yield from self.text.unknown("text")
        yield from self.reasoning.unknown("reasoning")
        yield from (f"include {name}" for name in self.include if name != _LOGPROBS)

    def specs(self) -> list[RequestSpec]:
        form, wants_logprobs = self.text.format, _LOGPROBS in self.include or self.top_logprobs
        schema = form.schema_ if form.type == "json_schema" else None
        spec = RequestSpec(
            self.options(self.max_output_tokens, self.top_logprobs if wants_logprobs else None),
            messages=self._messages(),
            calls=self._calls(),
            json_format=None if form.type == "text" else JsonFormat(schema, "text.format.schema"),
            last_fault=self._last_fault(),
        )
        return [self.with_thinking(spec)]

    def own_effort(self) -> Effort | None:
        return self.reasoning.effort

    def _calls(self) -> Calls:
        tools, choice = [tool for _, tool in self.declared()], self.tool_choice
        if len(tools) > MOST_TOOLS:
            raise ParameterError("tools", f"there are more than {MOST_TOOLS}; offer fewer.")
        if isinstance(choice, str):
            return Calls(tools, choice, None, self.parallel_tool_calls)
        if isinstance(choice, NamedChoice):
            return Calls(tools, "required", [choice.flat], is_parallel=False)
        names = [each.flat for each in choice.tools]
        return Calls(tools, choice.mode, names, self.parallel_tool_calls)

    def _last_fault(self) -> ParameterError | None:
        last = len(self.input) - 1
        return (
            first_fault(self.input[last].content, f"input[{last}].content") if self.input else None
        )

    def _messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for index, item in enumerate(self.input):
            is_last = index == len(self.input) - 1
            if not (message := _message(item, f"input[{index}]", is_last, self.notes.append)):
                continue
            if messages and _goes_on(messages[-1], message):
                for name, value in message.items():
                    if name != "role":
                        messages[-1].setdefault(name, []).extend(value)
            else:
                messages.append(message)
        return messages


def _message(item: Item, place: str, is_last: bool, note: Note) -> dict[str, Any] | None:
    def parts(name: str) -> list[dict[str, Any]]:
        return [
            sent_part(part.given(), f"{place}.{name}[{index}]", is_last)
            if part.type in IMAGES
            else {"type": "text", "text": text_of(part, note)}
            for index, part in enumerate(getattr(item, name))
            if part.type not in THOUGHTS
        ]

    if item.type == "message" and (item.role or is_last):
        if not item.role:
            raise ParameterError(f"{place}.role", "it is missing; say whose message this is.")
        return {"role": item.role, "content": parts("content")}
    if item.type == "reasoning":
        text = "".join(text_of(part, note) for part in item.content if part.type not in THOUGHTS)
        return {"role": "assistant", "reasoning_content": text}
    if item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        function = {"name": Declared(item.name, item.namespace).flat, "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": item.call_id, "function": function}]}
    if item.type.endswith("_call_output"):
        return {"role": "tool", "tool_call_id": item.call_id, "content": parts("output")}
    if is_last:
        why = (
            _STATELESS if item.type == "item_reference" else f"{item.type!r:.40} is not read here."
        )
        raise unsupported(f"{place}.type", why)
    note(
        f"An item of the type {item.type!r:.40} is left out of a history, since it cannot be read."
    )
    return None


def _goes_on(last: dict[str, Any], message: dict[str, Any]) -> bool:
    """One turn of the assistant comes as several items: its reasoning, its text and its calls."""
    if not last["role"] == message["role"] == "assistant" or "reasoning_content" in message:
        return False
    return "tool_calls" in message or "content" not in last
