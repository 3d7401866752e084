"""Guides change a reply's logits before each token is chosen: a grammar, penalties, biases."""

import json
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from deltafin.client.arrays import Array
from deltafin.client.requests.spec import Calls, Penalties, Tool
from deltafin.client.text.chat import ChatFormat, JsonFormat
from deltafin.client.text.grammar import CallShape, ReplyShape, json_rule
from deltafin.client.text.json_objects import ParameterError, unsupported
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.tokenizers.json_tokenizer import JsonTokenizer
from deltafin.client.text.tokenizers.k3 import K3Tokenizer
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size

ANY_OBJECT = {"type": "object"}
MOST_SCHEMA = 1_000_000
FORCED_TOKENS = 64


class Guide(Protocol):
    """Has a say in each token of one reply. Drafts are checked after it, and cannot evade it."""

    def steer(self, logits: Array) -> Array:
        """The logits to choose from. Those given stay as they are."""

    def allows(self, tokens: Sequence[int]) -> bool:
        """Whether these ids could be pushed next."""

    def push(self, token: int) -> None:
        """Takes the next id, which is never the stop id."""


class Vocabulary:
    """A model's tokens as bytes, and the grammars that are made of them."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer, stops = tokenizer, sorted(stop_ids) or None
        if isinstance(tokenizer, K3Tokenizer):
            wrapper = TokenizerWrapper(_Wrapped(tokenizer, (stops or tokenizer.control_ids)[0]))
            self._tokens = LLTokenizer(wrapper, eos_token=stops)
        else:
            assert isinstance(tokenizer, JsonTokenizer)
            self._tokens = LLTokenizer(tokenizer.source, eos_token=stops)

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token]) if token < self._tokens.vocab_size else b""

    def is_control(self, token: int) -> bool:
        return token < self._tokens.vocab_size and self._tokens.is_special_token(token)

    def text_of(self, ids: Sequence[int]) -> str:
        stream = self._tokenizer.stream()
        return "".join(map(stream.push, ids)) + stream.flush()

    def guide(
        self,
        chat: ChatFormat,
        form: JsonFormat | None,
        calls: Calls,
        thinks: bool,
        follows_result: bool = False,
    ) -> Callable[[], Guide]:
        schema = None
        if form:
            schema = ANY_OBJECT if form.schema is None else form.schema
            if fault := self._fault(schema):
                raise unsupported(form.place, fault)
        forms = [CallShape(it.name, self._arguments(it), it.is_strict) for it in calls.allowed]
        shape = ReplyShape(
            schema, forms, calls.choice == "required", calls.is_parallel, thinks, follows_result
        )
        matcher = LLMatcher(self._tokens, chat.grammar(shape), log_level=0)
        if matcher.is_error():
            raise unsupported(form.place if form else "tools", _unenforceable(matcher.get_error()))
        return lambda: _GrammarGuide(matcher.deep_copy())

    def _arguments(self, tool: Tool) -> dict[str, Any]:
        """Only a strict tool is refused for a schema that cannot be kept to."""
        schema = tool.function.get("parameters") or {"additionalProperties": not tool.is_strict}
        schema = ANY_OBJECT | schema
        if schema["type"] != "object":
            raise ParameterError(tool.place, "arguments are an object; give the schema that type.")
        if (fault := self._fault(schema)) and tool.is_strict:
            raise unsupported(tool.place, fault)
        return ANY_OBJECT if fault else schema

    def _fault(self, schema: dict[str, Any]) -> str | None:
        if len(json.dumps(schema)) > MOST_SCHEMA:
            return f"the schema is larger than {format_size(MOST_SCHEMA)}; shorten it."
        matcher = LLMatcher(
            self._tokens, f"start: value\n{json_rule('value', schema)}", log_level=0
        )
        # Some faults show only in use, perhaps after an hour's thought. So this goes the way that
        # every answer must take, up to its first choice.
        for _ in range(FORCED_TOKENS):
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            if matcher.is_error() or matcher.is_accepting() or not allowed:
                break
            first = self.bytes_of(allowed[0])[:1]
            if not all(self.bytes_of(token).startswith(first) for token in allowed):
                break
            matcher.consume_token(min(allowed, key=lambda token: len(self.bytes_of(token))))
        return _unenforceable(matcher.get_error()) if matcher.is_error() else None


class _Wrapped:
    """Kimi's tokenizer as llguidance takes it."""

    bos_token_id = None

    def __init__(self, tokenizer: K3Tokenizer, end: int) -> None:
        self.eos_token_id = end
        self.special_token_ids = list(tokenizer.control_ids)
        self.tokens = [tokenizer.bytes_of(token) for token in range(tokenizer.control_ids.stop)]
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)


class _GrammarGuide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def steer(self, logits: Array) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, -np.inf)

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"In mid-answer, {_unenforceable(self._matcher.get_error())}")


class PenaltyGuide:
    def __init__(self, penalties: Penalties, prompt: Sequence[int] = ()) -> None:
        self._penalties = penalties
        self._recent = deque(prompt if penalties.repetition != 1 else (), penalties.window)
        self._seen = Counter(self._recent)
        self._counts = Counter[int]()

    def steer(self, logits: Array) -> Array:
        penalties, logits = self._penalties, logits.copy()
        if penalties.repetition != 1:
            seen = np.fromiter(self._seen, np.int64)
            logits[seen] *= np.where(
                logits[seen] > 0, 1 / penalties.repetition, penalties.repetition
            )
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[list(self._counts)] -= penalties.presence + penalties.frequency * counts
        logits[list(penalties.bias)] += np.fromiter(penalties.bias.values(), np.float32)
        return logits

    def allows(self, tokens: Sequence[int]) -> bool:
        return True

    def push(self, token: int) -> None:
        self._counts[token] += 1
        if len(self._recent) == self._recent.maxlen:
            self._seen -= Counter([self._recent[0]])
        self._recent.append(token)
        self._seen[token] += 1


def _unenforceable(error: str) -> str:
    return f"the schema cannot be enforced ({error.splitlines()[0]:.200}); simplify it."
