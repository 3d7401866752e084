"""The reply of /v1/responses: a list of items, and the events that build it."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from deltafin.client.decoding.answer import Answer
from deltafin.client.requests.spec import RequestSpec
from deltafin.client.server.errors import ApiError
from deltafin.client.server.openai.json_parts import logprobs_json
from deltafin.client.server.openai.responses_input import Declared, ResponsesBody
from deltafin.client.server.output import (
    Cursor,
    Json,
    TokenUsage,
    named_event,
    new_id,
    timings_of,
    warnings_of,
)
from deltafin.client.server.served_model import ServedModel
from deltafin.client.text import json_text
from deltafin.client.text.chat import ToolCall

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
)


class ResponsesOutput:
    def __init__(
        self, body: ResponsesBody, specs: Sequence[RequestSpec], served: ServedModel
    ) -> None:
        self._declared = {declared.flat: declared for declared, _ in body.declared()}
        self._vocabulary = served.vocabulary
        self._cursor = Cursor(served.vocabulary)
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json | None = None
        choice = body.tool_choice
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: getattr(body, name) for name in _ECHOED},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": {"format": {"type": "text"} | body.text.format.given()},
            "tools": [{"type": tool.type} | tool.given() for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.given(),
            "store": False,
            "truncation": "disabled",
            **warnings_of(body.notes),
        }

    def begin(self) -> Iterator[str]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def grow(self, answers: Sequence[Answer]) -> Iterator[str]:
        growth = self._cursor.read(answers[0].pieces)
        if growth.reasoning:
            yield from self._extend("reasoning", growth.reasoning)
        if growth.text:
            logprobs = logprobs_json(growth.logprobs, self._vocabulary)
            yield from self._extend("message", growth.text, logprobs=logprobs)

    def keep_alive(self) -> str:
        """An event, since a comment does not reset Codex's idle timer."""
        brief: Json = self._response | {"instructions": None, "tools": []}
        return self._event("in_progress", response=brief)

    def end(self, answers: Sequence[Answer], usage: TokenUsage) -> Iterator[str]:
        (answer,) = answers
        status = "completed" if answer.finish_reason == "stop" else "incomplete"
        yield from self._close(status)
        for call in answer.tool_calls:
            yield from self._call(call)
        self._response |= {"status": status, "output": self._items, "usage": _usage(usage)}
        self._response["timings"] = timings_of(answers)
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response | failed)

    def whole(self, answers: Sequence[Answer], usage: TokenUsage) -> Json:
        for _ in itertools.chain(self.grow(answers), self.end(answers, usage)):
            pass
        return self._response

    def _extend(self, kind: str, text: str, **rest: list[Json]) -> Iterator[str]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            part: Json = {"type": _PARTS[kind], "text": ""}
            if kind == "message":
                item: Json = {"id": new_id("msg_"), "role": "assistant"}
                part |= {"annotations": [], "logprobs": []}
            else:
                item = {"id": new_id("rs_"), "summary": []}
            self._open = item = item | {"type": kind, "content": []}
            yield self._add(item)
            item["content"].append(part)
            yield self._of_item("content_part.added", content_index=0, part=part)
        (part,) = self._open["content"]
        part["text"] += text
        for name, entries in rest.items():
            part[name] += entries
        yield self._of_item(f"{part['type']}.delta", content_index=0, delta=text, **rest)

    def _close(self, status: str) -> Iterator[str]:
        item, self._open = self._open, None
        if item:
            (part,) = item["content"]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._of_item(f"{part['type']}.done", content_index=0, **whole)
            yield self._of_item("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[str]:
        tool = self._declared.get(call.name, Declared(call.name))
        if tool.is_custom:
            kind, prefix, name, text = "custom_tool_call", "ctc_", "input", _free_text(call)
        else:
            kind, prefix, name, text = "function_call", "fc_", "arguments", call.arguments
        item = {"id": new_id(prefix), "type": kind, "call_id": new_id("call_"), "name": tool.name}
        item |= {name: ""} | ({"namespace": tool.namespace} if tool.namespace else {})
        yield self._add(item)
        item[name] = text
        yield self._of_item(f"{kind}_{name}.delta", delta=text)
        yield self._of_item(f"{kind}_{name}.done", **{name: text})
        yield self._done("completed")

    def _add(self, item: Json) -> str:
        item["status"] = "in_progress"
        self._items.append(item)
        return self._event("output_item.added", output_index=len(self._items) - 1, item=item)

    def _done(self, status: str) -> str:
        item = self._items[-1]
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _of_item(self, kind: str, /, **fields: Any) -> str:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, /, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _free_text(call: ToolCall) -> str:
    with contextlib.suppress(ValueError):
        arguments = json_text.parse(call.arguments)
        if isinstance(arguments, dict) and isinstance(text := arguments.get("input"), str):
            return text
    return call.arguments


def _usage(usage: TokenUsage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }
