"""The replies of /v1/chat/completions and /v1/completions."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from deltafin.client.decoding.answer import Answer, Logprob
from deltafin.client.requests.spec import RequestSpec
from deltafin.client.server.errors import ApiError
from deltafin.client.server.openai.chat_input import ChatBody, CompletionBody, TextBody
from deltafin.client.server.openai.json_parts import error_json, logprobs_json
from deltafin.client.server.output import (
    Cursor,
    Growth,
    Json,
    TokenUsage,
    new_id,
    timings_of,
    to_json,
    warnings_of,
)
from deltafin.client.server.served_model import ServedModel
from deltafin.client.server.tracker import is_whole


class _Completion(ABC):
    def __init__(
        self, body: CompletionBody, specs: Sequence[RequestSpec], served: ServedModel, kind: str
    ) -> None:
        count, is_chat = body.choices * len(specs), specs[0].messages is not None
        self._with_logprobs = specs[0].options.logprobs is not None
        self._vocabulary = served.vocabulary
        self._cursors = [Cursor(served.vocabulary, is_chat) for _ in range(count)]
        self._ended: set[int] = set()
        self._with_usage = body.stream_options.include_usage
        self._with_timings, self._started = body.timings_per_token, time.monotonic()
        self._progress = [-1] * count if body.return_progress else None
        prefix = "chatcmpl-" if is_chat else "cmpl-"
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time())}
        self._head["model"] = served.name
        self._warnings = warnings_of(body.notes)

    def grow(self, answers: Sequence[Answer]) -> Iterator[str]:
        for index, answer in enumerate(answers):
            is_over = is_whole(answer)  # Before the pieces are read, or the last could be missed.
            growth = self._cursors[index].read(answer.pieces)
            yield from self._tell_progress(index, answer)
            for choice in self._deltas(index, growth, answer):
                yield self._chunk(index, choice, answers if self._with_timings else ())
            if is_over and index not in self._ended:
                self._ended.add(index)
                *calls, last = self._last(answer)
                yield from (self._chunk(index, choice) for choice in calls)
                yield self._chunk(index, last, answers, **self._warnings)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self, answers: Sequence[Answer], usage: TokenUsage) -> Iterator[str]:
        if self._with_usage:
            yield _event(self._head | {"choices": []} | _figures(answers, usage))
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> str:
        return _event(error_json(error))

    def whole(self, answers: Sequence[Answer], usage: TokenUsage) -> Json:
        choices = [
            {"index": index} | self._choice(index, self._cursors[index].read(answer.pieces), answer)
            for index, answer in enumerate(answers)
        ]
        return self._head | {"choices": choices} | _figures(answers, usage) | self._warnings

    def _tell_progress(self, index: int, answer: Answer) -> Iterator[str]:
        total, cached = len(answer.prompt_ids), answer.stats.cached_tokens
        processed = min(total, max(cached, answer.read_tokens))
        if self._progress and processed > self._progress[index]:
            self._progress[index], ms = processed, round(1000 * (time.monotonic() - self._started))
            progress = {"total": total, "cache": cached, "processed": processed, "time_ms": ms}
            yield self._chunk(index, self._nothing(), prompt_progress=progress)

    def _chunk(self, index: int, choice: Json, timed: Sequence[Answer] = (), **rest: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | choice
        rest |= {"usage": None} if self._with_usage else {}
        rest |= {"timings": timings_of(timed)} if timed else {}
        return _event(self._head | {"choices": [choice]} | rest)

    @abstractmethod
    def _nothing(self) -> Json: ...

    @abstractmethod
    def _deltas(self, index: int, growth: Growth, answer: Answer) -> Iterator[Json]: ...

    @abstractmethod
    def _last(self, answer: Answer) -> Iterator[Json]: ...

    @abstractmethod
    def _choice(self, index: int, growth: Growth, answer: Answer) -> Json: ...


class ChatOutput(_Completion):
    def __init__(self, body: ChatBody, specs: Sequence[RequestSpec], served: ServedModel) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, specs, served, kind)

    def begin(self) -> Iterator[str]:
        for index in range(len(self._cursors)):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _deltas(self, index: int, growth: Growth, answer: Answer) -> Iterator[Json]:
        texts = {"reasoning_content": growth.reasoning, "content": growth.text}
        if delta := {name: text for name, text in texts.items() if text}:
            yield {"delta": delta, "logprobs": self._logprobs(growth)}

    def _last(self, answer: Answer) -> Iterator[Json]:
        for index, call in enumerate(self._calls(answer)):
            yield {"delta": {"tool_calls": [{"index": index} | call]}}
        yield {"delta": {}, "finish_reason": _reason(answer)}

    def _choice(self, index: int, growth: Growth, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": growth.text, "refusal": None}
        if growth.reasoning:
            message["reasoning_content"] = growth.reasoning
        if calls := self._calls(answer):
            message |= {"content": growth.text or None, "tool_calls": calls}
        logprobs = self._logprobs(growth)
        return {"message": message, "logprobs": logprobs, "finish_reason": _reason(answer)}

    def _calls(self, answer: Answer) -> list[Json]:
        calls = answer.tool_calls
        return [{"id": new_id("call_"), "type": "function", "function": vars(c)} for c in calls]

    def _logprobs(self, growth: Growth) -> Json | None:
        if not self._with_logprobs:
            return None
        return {"content": logprobs_json(growth.logprobs, self._vocabulary), "refusal": None}


class TextOutput(_Completion):
    def __init__(self, body: TextBody, specs: Sequence[RequestSpec], served: ServedModel) -> None:
        super().__init__(body, specs, served, "text_completion")
        texts = [p if isinstance(p, str) else served.vocabulary.text_of(p) for p in body.prompts]
        texts = [text for text in texts for _ in range(body.choices)]
        self._tokenizer = served.model.tokenizer
        self._echoes = [text * body.echo for text in texts]
        self._offsets = [len(text) for text in texts]
        self._is_scored = specs[0].context is not None
        self._unscored = set(range(len(texts))) if self._is_scored else set[int]()

    def begin(self) -> Iterator[str]:
        echoes = () if self._is_scored else self._echoes
        return (self._chunk(n, {"text": echo}) for n, echo in enumerate(echoes) if echo)

    def _nothing(self) -> Json:
        return {"text": ""}

    def _deltas(self, index: int, growth: Growth, answer: Answer) -> Iterator[Json]:
        if index in self._unscored and answer.prompt_logprobs:
            self._unscored.remove(index)
            yield {"text": self._echoes[index], "logprobs": _table(*self._scores(index, answer))}
        if growth.text:
            placed = self._placed(index, growth.text, growth.logprobs)
            yield {
                "text": growth.text,
                "logprobs": _table(*placed) if self._with_logprobs else None,
            }

    def _scores(self, index: int, answer: Answer) -> tuple[list[Logprob], list[int]]:
        """Counted from the end, since the tokenizer may have put a token before the text."""
        stream, end = self._tokenizer.stream(), len(self._echoes[index])
        *starts, length = accumulate((len(stream.push(t)) for t in answer.prompt_ids), initial=0)
        shift = length + len(stream.flush()) - end
        return answer.prompt_logprobs, [max(0, start - shift) for start in starts]

    def _placed(
        self, index: int, text: str, tokens: list[Logprob]
    ) -> tuple[list[Logprob], list[int]]:
        offsets = accumulate((len(each.text) for each in tokens), initial=self._offsets[index])
        self._offsets[index] += len(text)
        return tokens, [min(offset, self._offsets[index]) for offset in offsets][:-1]

    def _last(self, answer: Answer) -> Iterator[Json]:
        yield {"text": "", "finish_reason": answer.finish_reason}

    def _choice(self, index: int, growth: Growth, answer: Answer) -> Json:
        # Harnesses count on one entry for each new token, even for one that ends the text.
        own = answer.logprobs if self._is_scored else growth.logprobs
        tokens, offsets = self._placed(index, growth.text, own)
        if self._is_scored:
            scores, starts = self._scores(index, answer)
            tokens, offsets = scores + tokens, starts + offsets
        return {
            "text": self._echoes[index] + growth.text,
            "logprobs": _table(tokens, offsets) if self._with_logprobs else None,
            "finish_reason": answer.finish_reason,
        }


def _table(tokens: list[Logprob], offsets: list[int]) -> Json:
    return {
        "tokens": [each.text for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": list(map(_alternatives, tokens)),
        "text_offset": offsets,
    }


def _alternatives(chosen: Logprob) -> Json | None:
    if chosen.logprob is None:
        return None
    # Worst first, so that of two tokens that are spelled alike the likelier stays.
    return {chosen.text: chosen.logprob} | {each.text: each.logprob for each in chosen.top[::-1]}


def _reason(answer: Answer) -> str | None:
    is_call = answer.tool_calls and answer.finish_reason == "stop"
    return "tool_calls" if is_call else answer.finish_reason


def _figures(answers: Sequence[Answer], usage: TokenUsage) -> Json:
    return {"usage": _usage(usage), "timings": timings_of(answers)}


def _usage(usage: TokenUsage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def _event(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"
