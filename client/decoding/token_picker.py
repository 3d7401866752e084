"""Picks an answer's tokens from the model's logits, and decides where it ends."""

import secrets
from collections.abc import Collection

from deltafin.client.arrays import Array
from deltafin.client.decoding.answer import Answer, FinishReason, Piece
from deltafin.client.decoding.logprobs import logprob_of
from deltafin.client.decoding.sampling import narrowed, sample
from deltafin.client.decoding.stop_strings import StopStrings
from deltafin.client.requests.builder import Request
from deltafin.client.text.tokenizers.base import Tokenizer


class TokenPicker:
    def __init__(self, request: Request, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        options = self._options = request.options
        self._seed = secrets.randbits(32) if options.seed is None else int(options.seed)
        self.answer = Answer(request.prompt, seed=self._seed if options.temperature else None)
        self.ids = list(request.prompt)
        """The prompt and the answer so far."""
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._parser = request.parser()
        self._guides = [make() for make in request.guides]
        self._most_calls = request.most_calls
        self._stops = StopStrings(options.stops)
        self._budget = options.think_budget
        if not self.room and request.scored_from is None:
            self._finish("length")
        self._keep_to_budget()
        output = self.answer.output_ids
        while len(output) < len(options.resume) and not self.answer.finish_reason:
            self._add(options.resume[len(output)])
            self._keep_to_budget()

    @property
    def room(self) -> int:
        """For further tokens."""
        return (self._options.max_new or 0) - len(self.answer.output_ids)

    @property
    def is_thinking(self) -> bool:
        return self._parser.thinking

    def choose(self, logits: Array) -> list[int]:
        """Adds a token, and any that the thinking budget forces after it, and gives them."""
        options, output = self._options, self.answer.output_ids
        if not self.room:  # Only the prompt was to be scored.
            self._finish("length")
            return []
        place, steered = len(output), logits
        for guide in self._guides:
            steered = guide.steer(steered)
        steered = narrowed(steered, options.temperature, options.top_k, options.min_p)
        self._add(sample(steered, options.temperature, options.top_p, self._seed, place), logits)
        self._keep_to_budget()
        return output[place:]

    def _keep_to_budget(self) -> None:
        place = len(self.answer.output_ids)
        if self._budget is None or place < self._budget or not self._parser.thinking:
            return
        forced = self._parser.end_thinking()
        resumed = list(self._options.resume[place : place + len(forced)])
        if resumed != forced[: len(resumed)]:
            return  # They were thought under a higher budget, and stand.
        if not all(guide.allows(forced) for guide in self._guides):
            return  # A grammar lets a character or a tag end first.
        self._budget = None
        # The model sees these with its next pass, which they do not make dearer.
        for token in forced:
            if not self.answer.finish_reason:
                self._add(token)

    def _add(self, token: int, logits: Array | None = None) -> None:
        answer, count = self.answer, self._options.logprobs
        logprob = None if count is None else logprob_of(token, logits, count, self._tokenizer)
        answer.logprobs += [logprob] if logprob else []
        answer.output_ids.append(token)
        self.ids.append(token)
        if token in self._stop_ids:
            self._finish("stop")
            return
        for guide in self._guides:
            guide.push(token)
        answer.reasoning_tokens += self._parser.thinking
        delta = self._parser.push(token)
        self._write(Piece(self._stops.push(delta.text), delta.reasoning, logprob))
        if self._stops.reached or not self.room:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        rest = self._parser.finish(has_stopped=reason == "stop")
        self.answer.tool_calls = self._parser.tool_calls[: self._most_calls]
        piece = Piece(self._stops.push(rest.text, is_last=True), rest.reasoning)
        if piece.text or piece.reasoning:
            self._write(piece)
        self.answer.stop_text = self._stops.reached
        self.answer.finish_reason = "stop" if self._stops.reached else reason

    def _write(self, piece: Piece) -> None:
        self.answer.text += piece.text
        self.answer.reasoning += piece.reasoning
        self.answer.pieces.append(piece)
