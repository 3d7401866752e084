"""The one parser of OpenAI's fields for tools, JSON, biases and penalties.

The server's bodies extend its classes. The library and batches call `chat_spec` and `text_spec`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from deltafin.client.requests.spec import Calls, Options, Penalties, RequestSpec, Tool
from deltafin.client.requests.thinking import EFFORT_FIELDS, Thinking
from deltafin.client.text import json_text
from deltafin.client.text.chat import LEVELS, JsonFormat, ToolChoice, check_effort
from deltafin.client.text.json_objects import BodyObject, Name, ParameterError

LAST_N = 64
"""How far back `repeat_penalty` looks, as in llama.cpp."""

Penalty = Annotated[float, Field(ge=-2, le=2)]
Factor = Annotated[float, Field(ge=0.01, le=100)]


class Schema(BodyObject):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool | None = None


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

    def format(self) -> JsonFormat | None:
        if self.type != "json_schema":
            return None if self.type == "text" else JsonFormat(None, "response_format")
        place = "response_format.json_schema"
        if not self.json_schema:
            raise ParameterError(place, "it is missing; send it, with a schema.")
        return JsonFormat(self.json_schema.schema_, f"{place}.schema")


class PenaltyFields(BodyObject):
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    repetition_penalty: Factor = 1.0
    repeat_penalty: Factor | Literal[0] = 1.0
    repeat_last_n: int | None = Field(None, ge=-1)

    def penalties(self) -> Penalties:
        penalties = Penalties(self.presence_penalty, self.frequency_penalty, self.logit_bias)
        factor, window = self.repetition_penalty, self.repeat_last_n
        if factor == 1:
            factor, window = self.repeat_penalty or 1, LAST_N if window is None else window
        if factor == 1 or window == 0:
            return penalties
        return replace(penalties, repetition=factor, window=None if window == -1 else window)


class ChatFields(BodyObject):
    tools: list[ChatTool] = Field([])
    tool_choice: ToolChoice | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()

    def calls(self) -> Calls:
        tools = [each.function.tool(f"tools[{n}].function") for n, each in enumerate(self.tools)]
        choice, is_parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return Calls(tools, choice, None, is_parallel)
        if isinstance(choice, ChatTool):
            return Calls(tools, "required", [choice.function.name], is_parallel=False)
        names = [each.function.name for each in choice.allowed_tools.tools]
        return Calls(tools, choice.allowed_tools.mode, names, is_parallel)


def text_spec(prompt: str | Sequence[int], **fields: Any) -> RequestSpec:
    """`fields` are those of `PenaltyFields` and `Options`."""
    penalties = PenaltyFields.read(_take(PenaltyFields, fields)).penalties()
    return RequestSpec(Options(**fields), penalties, prompt)


def chat_spec(
    messages: Sequence[Mapping[str, Any]],
    effort: str | None = None,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **fields: Any,
) -> RequestSpec:
    """`fields` are those of `ChatFields` and of `text_spec`."""
    check_effort(effort)
    given = json_text.checked_copy(_take(ChatFields, fields))
    tools = given.pop("tools", None)
    listed = tools if isinstance(tools, list) else []
    # Templates also take bare functions, and shapes of their own while no grammar is involved.
    wrapped = [
        {"function": t} if isinstance(t, dict) and "function" not in t else t for t in listed
    ]
    chat = ChatFields.read(given)
    is_enforced = chat.response_format.format() or chat.tool_choice not in ("auto", "none")
    if wrapped and (is_enforced or any(map(_is_strict, wrapped))):
        # Where the model is free to answer, released programs rely on tools shown as given.
        chat, tools = ChatFields.read(given | {"tools": wrapped}), None if is_enforced else tools
    spec = replace(
        text_spec((), **fields),
        messages=() if messages is None else messages,
        effort=effort,
        json_format=chat.response_format.format(),
        calls=chat.calls(),
        raw_tools=tools,
        continues=bool(continue_final_message),
    )
    if chat_template_kwargs is None:
        return spec
    if not isinstance(variables := json_text.checked_copy(chat_template_kwargs), dict):
        raise ParameterError("chat_template_kwargs", "it must be an object.")
    wish = Thinking(budget=spec.options.think_budget).take({"reasoning_effort": effort})
    return with_variables(spec, variables, wish)


def with_variables(spec: RequestSpec, variables: dict[str, Any], wish: Thinking) -> RequestSpec:
    """Those that set the thinking do so for every family, whatever its template calls them."""
    read = Thinking().take(variables).read
    others = {name: value for name, value in variables.items() if name not in read}
    for name in EFFORT_FIELDS:
        if (value := others.get(name)) is not None:
            why = f"{value!r:.60} is no effort; use {', '.join(LEVELS)} or off."
            raise ParameterError(f"chat_template_kwargs.{name}", why)
    return replace(spec.thinking(wish.take(variables)), variables=others)


def _is_strict(tool: Any) -> bool:
    function = isinstance(tool, dict) and tool["function"]
    return isinstance(function, dict) and bool(function.get("strict"))


def _take(kind: type[BodyObject], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in kind.model_fields if name in fields}
