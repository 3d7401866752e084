"""A reply: its pieces as they come, and afterwards the whole with its figures."""

import weakref
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from deltafin.client.decoding.answer import Answer, FinishReason, Logprob, Piece, Stats
from deltafin.client.store.routes import Routes
from deltafin.client.text.chat import ToolCall

if TYPE_CHECKING:
    from deltafin.client.decoding.scheduler import Scheduler
    from deltafin.client.requests.builder import Request
    from deltafin.daemon.protocol.activity import Activity


class Reply:
    """An iterator that computes as it is read, and takes the model's other open replies along.

    The attributes hold what has been computed so far.
    """

    def __init__(self, scheduler: "Scheduler", request: "Request") -> None:
        """Makes room now, or raises. The work starts when a reply is read."""
        self._scheduler = scheduler
        self._generation = scheduler.submit(request)
        self._answer = self._generation.answer
        self._read = 0
        # A reply that nobody holds must not go on in the passes of others.
        self._finalizer = weakref.finalize(self, self._generation.cancel)
        self._finalizer.atexit = False
        scheduler.admit()
        if self._answer.error:
            self._finalizer.detach()
            raise self._answer.error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        answer = self._answer
        try:
            while self._read == len(answer.pieces) and not self._generation.is_over:
                self._scheduler.step()
        except BaseException:
            self.close()
            raise
        if self._read < len(answer.pieces):
            self._read += 1
            return answer.pieces[self._read - 1]
        self._finalizer.detach()  # An error leads back to this reply, and would keep it for ever.
        # Every time, or a reply that failed would pass for a finished one.
        raise answer.error or StopIteration

    def finish(self) -> Self:
        """Computes the rest."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Stops early."""
        self._generation.cancel()

    @property
    def activity(self) -> "Activity":
        """For the commands. It is not public."""
        return self._generation.activity

    @property
    def prompt_ids(self) -> list[int]:
        return self._answer.prompt_ids

    @property
    def output_ids(self) -> list[int]:
        """With the stop id, if it was reached."""
        return self._answer.output_ids

    @property
    def text(self) -> str:
        return self._answer.text

    @property
    def reasoning(self) -> str:
        return self._answer.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._answer.tool_calls

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._answer.finish_reason

    @property
    def logprobs(self) -> list[Logprob]:
        return self._answer.logprobs

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """From `Model.score`, one for each token of its text."""
        return self._answer.prompt_logprobs

    @property
    def seed(self) -> int | None:
        return self._answer.seed

    @property
    def stats(self) -> Stats:
        return self._answer.stats

    @property
    def routes(self) -> Routes:
        """With `routes=True`, those of every token that went through the model, in order."""
        return Routes.join(self._answer.routes)

    @property
    def profile(self) -> dict[str, dict[str, dict[str, float]]]:
        """For `prefill` and `decode`, each phase's `seconds` and `bytes` per token."""
        return {name: p.per_token() for name, p in self._answer.profiles.items() if p.tokens}


def result_of(answer: Answer | Reply) -> dict[str, Any]:
    """As the commands write it in JSON."""
    result: dict[str, Any] = {
        "prompt_ids": answer.prompt_ids,
        "output_ids": answer.output_ids,
        "text": answer.text,
        "reasoning": answer.reasoning,
        "finish_reason": answer.finish_reason,
        "stats": asdict(answer.stats),
    }
    if answer.tool_calls:
        result["tool_calls"] = [asdict(call) for call in answer.tool_calls]
    if answer.logprobs:
        result["logprobs"] = [asdict(each) for each in answer.logprobs]
    return result if answer.seed is None else result | {"seed": answer.seed}
