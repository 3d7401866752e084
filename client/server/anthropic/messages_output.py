"""The reply of /v1/messages: a list of blocks, and the events that build it."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from deltafin.client.decoding.answer import Answer
from deltafin.client.requests.spec import ContextError, RequestSpec
from deltafin.client.server.anthropic.messages_input import MessagesBody
from deltafin.client.server.errors import ApiError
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

SIGNATURE = "deltafin"
"""Clients drop thinking that has none. It is never checked."""
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_json(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(cause := error.__cause__, ContextError):
        # Claude Code shortens its history when it reads this.
        most = min(cause.context, cause.tokens - 1)
        message = f"prompt is too long: {cause.tokens} tokens > {most} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesOutput:
    def __init__(
        self, body: MessagesBody, specs: Sequence[RequestSpec], served: ServedModel
    ) -> None:
        self._cursor = Cursor(served.vocabulary)
        self._blocks: list[Json] = []
        self._has_begun = self._is_open = False
        self._message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            **warnings_of(body.notes),
        }

    def begin(self) -> Iterator[str]:
        """The first event needs the prompt's length, and so comes from `grow`."""
        return iter(())

    def grow(self, answers: Sequence[Answer]) -> Iterator[str]:
        (answer,) = answers
        if not self._has_begun:
            self._has_begun = True
            usage = _usage(TokenUsage(len(answer.prompt_ids), 0, 0, 0))
            yield named_event("message_start", message=self._message | {"usage": usage})
        growth = self._cursor.read(answer.pieces)
        yield from self._extend("thinking", growth.reasoning)
        yield from self._extend("text", growth.text)

    def keep_alive(self) -> str:
        return named_event("ping")

    def end(self, answers: Sequence[Answer], usage: TokenUsage) -> Iterator[str]:
        (answer,) = answers
        for call in answer.tool_calls:
            yield from self._call(call)
        yield from self._close()
        reason = "end_turn"
        if answer.finish_reason != "stop":
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        elif answer.stop_text is not None:
            reason = "stop_sequence"
        sequence = answer.stop_text if reason == "stop_sequence" else None
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        figures = {"usage": _usage(usage), "timings": timings_of(answers)}
        self._message |= delta | figures | {"content": self._blocks}
        yield named_event("message_delta", delta=delta, **figures)
        yield named_event("message_stop")

    def fail(self, error: ApiError) -> str:
        return named_event("error", **error_json(error))

    def whole(self, answers: Sequence[Answer], usage: TokenUsage) -> Json:
        for _ in itertools.chain(self.grow(answers), self.end(answers, usage)):
            pass
        return self._message

    def _extend(self, kind: str, text: str) -> Iterator[str]:
        if not text:
            return
        if not (self._is_open and self._blocks[-1]["type"] == kind):
            signed = {"signature": ""} if kind == "thinking" else {}
            yield from self._open({"type": kind, kind: ""} | signed)
        self._blocks[-1][kind] += text
        yield self._delta(kind, **{kind: text})

    def _call(self, call: ToolCall) -> Iterator[str]:
        given = None
        with contextlib.suppress(ValueError):
            given = json_text.parse(call.arguments)
        if not isinstance(given, dict):  # K3 can write any text there, and a block cannot hold it.
            yield from self._extend("text", f"{call.name}({call.arguments})")
            return
        block = {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": {}}
        yield from self._open(block)
        block["input"] = given
        yield self._delta("input_json", partial_json=call.arguments)

    def _open(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._blocks.append(block)
        self._is_open = True
        yield named_event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _close(self) -> Iterator[str]:
        if self._is_open:
            self._is_open = False
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = SIGNATURE
                yield self._delta("signature", signature=SIGNATURE)
            yield named_event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, kind: str, /, **fields: str) -> str:
        delta = {"type": f"{kind}_delta", **fields}
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta=delta)


def _usage(usage: TokenUsage) -> Json:
    # The three counts add up to the prompt. Clients take 0 input tokens for a missing count.
    cached = max(0, min(usage.cached, usage.prompt - 1))
    return {
        "input_tokens": usage.prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
