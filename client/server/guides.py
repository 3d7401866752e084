"""What has a say in a reply's tokens beside the model: a grammar, penalties and biases."""

import json
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from deltafin.client.arrays import Array
from deltafin.client.decoding.request import Guide
from deltafin.client.server import grammars
from deltafin.client.server.errors import invalid, unsupported
from deltafin.client.server.grammars import Call, Shape
from deltafin.client.server.limits import MOST_SCHEMA
from deltafin.client.server.question import Calls, Format, Leaning, Tool
from deltafin.client.text.tokenizers.files import read_text
from deltafin.client.text.tokenizers.k3 import K3Tokenizer
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.engine.engine import Engine

ANY_OBJECT = {"type": "object"}


class Vocabulary:
    """A model's tokens as bytes, and the grammars that are made of them."""

    def __init__(self, engine: "Engine") -> None:
        tokenizer, folder = engine.tokenizer, engine.store.folder
        stops = sorted(engine.stop_ids) or None
        self._grammar = grammars.grammar_of(engine.chat, tokenizer)
        if isinstance(tokenizer, K3Tokenizer):
            wrapper = TokenizerWrapper(_Wrapped(tokenizer, (stops or tokenizer.control_ids)[0]))
            self._tokens = LLTokenizer(wrapper, eos_token=stops)
        else:
            self._tokens = LLTokenizer(read_text(folder / "tokenizer.json"), eos_token=stops)

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token]) if token < self._tokens.vocab_size else b""

    def is_control(self, token: int) -> bool:
        return token < self._tokens.vocab_size and self._tokens.is_special_token(token)

    def guide(self, form: Format | None, calls: Calls, thinks: bool) -> Callable[[], Guide] | None:
        """None if the reply is free."""
        if not form and not calls.needs_grammar:
            return None
        schema = None
        if form:
            schema = ANY_OBJECT if form.schema is None else form.schema
            if fault := _fault(schema):
                raise unsupported(form.place, fault)
        forms = [Call(tool.name, _arguments(tool), tool.is_strict) for tool in calls.allowed]
        shape = Shape(schema, forms, calls.choice == "required", calls.is_parallel, thinks)
        matcher = LLMatcher(self._tokens, self._grammar(shape), log_level=0)
        if matcher.is_error():
            raise unsupported(form.place if form else "tools", _unenforceable(matcher.get_error()))
        return lambda: _Grammar(matcher.deep_copy())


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


class _Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def steer(self, logits: Array) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, -np.inf)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"In mid-answer, {_unenforceable(self._matcher.get_error())}")


class Leaner:
    def __init__(self, leaning: Leaning) -> None:
        self._leaning = leaning
        self._counts = Counter[int]()

    def steer(self, logits: Array) -> Array:
        leaning, logits = self._leaning, logits.copy()
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[list(self._counts)] -= leaning.presence + leaning.frequency * counts
        logits[list(leaning.bias)] += np.fromiter(leaning.bias.values(), np.float32)
        return logits

    def push(self, token: int) -> None:
        self._counts[token] += 1


def _arguments(tool: Tool) -> dict[str, Any]:
    """Only a strict tool is refused for a schema that cannot be kept to."""
    schema = tool.function.get("parameters") or {"additionalProperties": not tool.is_strict}
    schema = ANY_OBJECT | schema
    if schema["type"] != "object":
        raise invalid(tool.place, "arguments are an object; give the schema that type.")
    if (fault := _fault(schema)) and tool.is_strict:
        raise unsupported(tool.place, fault)
    return ANY_OBJECT if fault else schema


def _fault(schema: dict[str, Any]) -> str | None:
    if len(json.dumps(schema)) > MOST_SCHEMA:
        return f"the schema is larger than {format_size(MOST_SCHEMA)}; shorten it."
    error = LLMatcher.validate_grammar(f"start: value\n{grammars.json_rule('value', schema)}")
    return _unenforceable(error) if error else None


def _unenforceable(error: str) -> str:
    return f"the schema cannot be enforced ({error.splitlines()[0]:.200}); simplify it."
