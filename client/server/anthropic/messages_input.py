"""The body of /v1/messages, whose blocks and tools become those of a chat."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PrivateAttr

from deltafin.client.requests.openai_fields import Function
from deltafin.client.requests.spec import Calls, RequestSpec, Tool
from deltafin.client.requests.thinking import Thinking
from deltafin.client.server import limits
from deltafin.client.server.bodies import Body, Effort, Stop
from deltafin.client.text import json_text
from deltafin.client.text.chat import JsonFormat
from deltafin.client.text.image_parts import holds_image, is_image_part, sent_part, source_of
from deltafin.client.text.json_objects import BodyObject, Name, ParameterError, unsupported
from deltafin.client.text.mending import as_parts, left_out
from deltafin.client.text.messages import not_text
from deltafin.client.text.turns import joined

# Claude Code opens its system prompt with this line, which differs between requests.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_THOUGHTS = "thinking", "redacted_thinking"
_TOOL_CHANGES = "tool_reference", "tool_addition", "tool_removal"


class ContentBlock(BodyObject):
    type: str = Field(examples=["text"])
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = Field({})
    tool_use_id: str | None = None
    content: Any = ""
    is_error: bool = False
    source: Any = None
    tool: Any = None
    tool_name: str | None = None


Blocks = Annotated[
    list[ContentBlock],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[ContentBlock]),
]


class InputMessage(BodyObject):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])


class _PlacedBlock(NamedTuple):
    block: ContentBlock
    place: str
    is_last: bool
    """Whether it is in the last message, not counting a prefill."""


class MessagesTool(BodyObject):
    type: str = Field("custom", examples=["custom"])
    name: Name = Field("unnamed")
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    def tool(self, place: str) -> Tool:
        if self.type != "custom":
            why = f"this server has no tool {self.type!r:.40}; offer only those with a schema."
            raise unsupported(f"{place}.type", why)
        if "name" not in self.model_fields_set:
            raise ParameterError(f"{place}.name", "it is missing; name the tool.")
        fields = self.model_dump(include={"name", "description", "strict"})
        tool = Function.read(fields | {"parameters": self.input_schema}).tool(place)
        return replace(tool, place=f"{place}.input_schema")


class MessagesToolChoice(BodyObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(BodyObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(BodyObject):
    type: Literal["json_schema"] = "json_schema"
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(BodyObject):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MOST_MESSAGES)
    system: Blocks = Field([])
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[Stop] = Field([], max_length=limits.MOST_STOPS)
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    tools: list[MessagesTool] = Field([], max_length=limits.MOST_TOOLS)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    source: ClassVar = "messages"
    refused: ClassVar = dict.fromkeys(
        ("container", "mcp_servers"), "this server runs no tools; leave it out."
    )
    harmless: ClassVar = Body.harmless | {"cache_control", "inference_geo", "speed"}

    _functions: dict[str, dict[str, Any]] = PrivateAttr({})

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        yield from self.output_config.unknown("output_config")

    def specs(self) -> list[RequestSpec]:
        tools = [tool.tool(f"tools[{number}]") for number, tool in enumerate(self.tools)]
        self._functions = {tool.name: tool.function for tool in tools}
        # One that is deferred is declared where the history finds it, so the beginning stays.
        listed = [t for t, given in zip(tools, self.tools, strict=True) if not given.defer_loading]
        wishes = {"thinking": self.thinking.given(), "reasoning_effort": self.output_config.effort}
        thinking, form = Thinking().take(wishes), self.output_config.format or self.output_format
        stops, messages = tuple(filter(None, self.stop_sequences)), self._chat()
        last = messages[-1]
        spec = RequestSpec(
            replace(self.options(self.max_tokens, None), stop=stops),
            messages=messages,
            json_format=JsonFormat(form.schema_, "output_config.format.schema") if form else None,
            calls=self._calls(tools),
            raw_tools=[{"type": "function", "function": tool.function} for tool in listed],
            continues=last["role"] == "assistant"
            and bool(last["content"])
            and not last["tool_calls"],
            last_fault=self._last_fault(),
            keeps_order=True,
            joins_texts=True,
        )
        return [spec.thinking(thinking)]

    def _calls(self, tools: list[Tool]) -> Calls:
        choice = self.tool_choice
        is_parallel = not choice.disable_parallel_tool_use
        if choice.type != "tool":
            return Calls(
                tools, "required" if choice.type == "any" else choice.type, None, is_parallel
            )
        if not choice.name:
            raise ParameterError("tool_choice.name", "it is missing; name the tool.")
        return Calls(tools, "required", [choice.name], is_parallel=False)

    def _last_index(self) -> int:
        """Before a prefill, which may be empty or come as several messages."""
        told = (n for n, message in enumerate(self.messages) if message.role != "assistant")
        return max(told, default=0)

    def _last_fault(self) -> ParameterError | None:
        last = self._last_index()
        for index, block in enumerate(self.messages[last].content):
            if block.type == "document" and _document(block) is None:
                return not_text(f"messages[{last}].content[{index}]", block.type)
        return None

    def _chat(self) -> list[dict[str, Any]]:
        system = joined([_BILLING.sub("", self._text(block)) for block in self.system])
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}] * bool(system)
        last_index = self._last_index()
        for role, run in itertools.groupby(enumerate(self.messages), lambda pair: pair[1].role):
            blocks = [
                _PlacedBlock(block, f"messages[{n}].content[{index}]", n == last_index)
                for n, message in run
                for index, block in enumerate(message.content)
            ]
            if role == "assistant":
                messages.append(self._assistant([each.block for each in blocks]))
            else:
                messages += self._told(role, blocks)
        last = messages[-1] if messages else {"role": "user"}
        if last["role"] == "assistant" and not (last["content"] or last["tool_calls"]):
            messages.pop()
        return messages or [{"role": "user", "content": ""}]

    def _assistant(self, blocks: list[ContentBlock]) -> dict[str, Any]:
        calls = [block for block in blocks if block.type == "tool_use"]
        others = (block for block in blocks if block.type not in ("tool_use", *_THOUGHTS))
        return {
            "role": "assistant",
            "content": "".join(map(self._text, others)),
            "reasoning_content": "".join(block.thinking for block in blocks),
            "tool_calls": [
                {
                    "id": it.id,
                    "type": "function",
                    "function": {"name": it.name, "arguments": it.input},
                }
                for it in calls
            ],
        }

    def _told(self, role: str, blocks: list[_PlacedBlock]) -> Iterator[dict[str, Any]]:
        """Results come first, since they must follow their calls."""
        results = [each for each in blocks if each.block.type == "tool_result"]
        for block, place, _ in results:
            inner = enumerate(self._inner(block.content))
            own = [_PlacedBlock(each, f"{place}.content[{n}]", False) for n, each in inner]
            content = self._content(own, "Error: " * block.is_error)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        content = self._content([each for each in blocks if each.block.type != "tool_result"])
        if content or (role == "user" and not results):
            yield {"role": role, "content": content}

    def _content(self, blocks: list[_PlacedBlock], lead: str = "") -> str | list[dict[str, Any]]:
        """Texts are paragraphs, but no space is added beside an image."""
        parts: list[Any] = [""]
        for is_image, run in itertools.groupby(blocks, lambda each: each.block.type == "image"):
            if is_image:
                parts += [sent_part(block.given(), place, is_last) for block, place, is_last in run]
                parts.append("")
            else:
                parts[-1] = joined([self._text(each.block) for each in run])
        parts[0] = lead + parts[0]
        if len(parts) == 1:
            return str(parts[0])
        return [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts if it]

    def _inner(self, content: Any) -> list[ContentBlock]:
        """The blocks of a result, which may also be any JSON value."""
        parts = as_parts(content)
        if isinstance(parts, list) and all(isinstance(p, dict) and "type" in p for p in parts):
            try:
                return list(map(ContentBlock.read, parts))
            except ParameterError:
                self.notes.append("A tool's result has malformed blocks, and is shown as JSON.")
        if isinstance(parts, list) and holds_image(parts):  # Its base64 must never become text.
            return [_as_block(part) for part in parts]
        return [_as_block(content)]

    def _text(self, block: ContentBlock) -> str:
        if block.type == "text":
            return block.text
        if block.type == "search_result":
            return joined([str(block.source or ""), *map(self._text, self._inner(block.content))])
        if block.type in _TOOL_CHANGES:
            return self._tool_change(block)
        text = _document(block)
        return left_out(block.type, self.notes.append) if text is None else text

    def _tool_change(self, block: ContentBlock) -> str:
        tool = block.tool if isinstance(block.tool, dict) else {}
        name = block.tool_name or str(tool.get("name"))
        if block.type == "tool_removal":
            return f"The tool {name} can no longer be called."
        declared = tool.get("definition") or self._functions.get(name, name)
        return f"This tool can now be called: {json_text.spaced(declared)}"


def _as_block(value: Any) -> ContentBlock:
    if is_image_part(value):
        return ContentBlock.read({"type": "image", "source": {"url": source_of(value)}})
    return ContentBlock.read({"type": "text", "text": json_text.spaced(value)})


def _document(block: ContentBlock) -> str | None:
    """Its text, if it is a document of plain text."""
    source = block.source if block.type == "document" and isinstance(block.source, dict) else {}
    return (
        text
        if source.get("type") == "text" and isinstance(text := source.get("data"), str)
        else None
    )
