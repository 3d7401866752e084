"""How well a model foretells a text, in windows that share their passes."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from deltafin.client.requests.spec import Options, RequestSpec
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.decoding.generation import Generation
    from deltafin.client.model import Model

USUAL_WINDOW = 4096
WINDOWS_AT_ONCE = 8


@dataclass
class Perplexity:
    window: int
    bytes: int
    tokens: int = 0
    """Those that were scored: all but the first."""
    log_likelihood: float = 0.0

    @property
    def perplexity(self) -> float:
        return math.exp(-self.log_likelihood / self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return -self.log_likelihood / math.log(2) / self.bytes


def measure(model: "Model", text: str, window: int | None) -> Perplexity:
    """Each window starts with the last token of the one before, so each token is scored once."""
    ids, context = model.tokenizer.encode(text), model.info.context
    if len(ids) < 2:
        raise InputError("The text has fewer than two tokens: give a longer one.")
    if window and window > context:
        raise InputError(f"The model's context is {context:,} tokens: lower --window.")
    result = Perplexity(window or min(USUAL_WINDOW, context), len(text.encode()))
    starts, running = deque(range(0, len(ids) - 1, result.window - 1)), deque["Generation"]()
    model.observer.inform(f"Scoring {len(ids):,} tokens, in windows of {result.window:,}.")
    try:
        while starts or running:
            while starts and len(running) < WINDOWS_AT_ONCE:
                start = starts.popleft()
                part = ids[start : start + result.window]
                request = model.prepare(RequestSpec(Options(0), prompt=part, context=()))
                running.append(model.submit(replace(request, is_one_off=True)))
            model.step()
            while running and running[0].is_over:
                answer = running.popleft().answer
                if answer.error:
                    raise answer.error
                scores = [each.logprob or 0.0 for each in answer.prompt_logprobs[1:]]
                result.tokens += len(scores)
                result.log_likelihood += math.fsum(scores)
                if starts or running:
                    done = f"{result.tokens:,} tokens"
                    model.observer.inform(f"After {done}: perplexity {result.perplexity:.4g}.")
    finally:
        for generation in running:
            generation.cancel()
    return result
