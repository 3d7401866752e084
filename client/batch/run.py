"""Works through a file of requests in shared passes, and goes on where it was stopped."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from deltafin.client.batch.input import BatchLine
from deltafin.client.batch.progress import BatchProgress
from deltafin.client.batch.results import Begun, Results
from deltafin.client.decoding.reply import result_of
from deltafin.tiers.errors import DeltafinError, InputError, PoolError, StoreError

if TYPE_CHECKING:
    from deltafin.client.decoding.generation import Generation
    from deltafin.client.model import Model
    from deltafin.client.requests.builder import Request

JOURNAL_EVERY_S = 2.0


@dataclass
class Totals:
    """Of one run."""

    failed: int = 0
    """For a cause that may pass. These are not written, so the next run tries them again."""
    answered: int = 0
    tokens: int = 0


class _RunningLine(NamedTuple):
    line: BatchLine
    name: str
    """In the journal."""
    notes: Sequence[str]


def refuse(line: BatchLine, results: Results, problem: str) -> str:
    """Records a bad line, and gives the warning."""
    results.add(line.key, _naming(line) | {"error": problem})
    return f"Line {line.number}: {problem}"


class Batch:
    def __init__(self, model: "Model", results: Results, defaults: dict[str, Any]) -> None:
        """`defaults` are options for the lines that do not set them."""
        self.totals = Totals()
        self.progress = BatchProgress()
        """Any thread may read it."""
        self._model = model
        self._results = results
        self._defaults = defaults
        self._running: dict[Generation, _RunningLine] = {}

    def run(
        self, lines: list[BatchLine], parallel: int, on_pass: Callable[[], None] = lambda: None
    ) -> None:
        waiting = deque(lines)
        self._model.limit_parallel(parallel)
        journal_due = started = time.monotonic()
        try:
            while waiting or self._running:
                while waiting and len(self._running) < parallel:
                    self._start(waiting.popleft())
                self._model.step()
                self._collect()
                now, totals = time.monotonic(), self.totals
                if now >= journal_due:
                    journal_due = now + JOURNAL_EVERY_S
                    self._write_journal()
                running = [generation.activity for generation in self._running]
                self.progress = BatchProgress(
                    len(lines), len(waiting), running, totals.answered, totals.tokens, now - started
                )
                if waiting or running:
                    on_pass()
        finally:
            if not (waiting or self._running or self.totals.failed):
                self._results.begun.clear()
            self._write_journal()

    def _start(self, line: BatchLine) -> None:
        def warn(text: str) -> None:
            self._model.observer.warn(f"Line {line.number}: {text}")

        try:
            request = self._model.prepare(line.spec(self._defaults), warn)
        except InputError as error:
            self._model.observer.warn(refuse(line, self._results, str(error)))
            return
        except StoreError as error:  # An image's first use asks the store about the tower.
            self._leave(line, error)
            return
        if request.images:
            self._results.check_tower(self._model.tower_edition)
        name = f"{line.key}-{_digest(self._model.info.id, request)}"
        if (begun := self._results.begun.get(name)) and request.options.logprobs is None:
            options = replace(request.options, resume=begun.output_ids, seed=begun.seed)
            request = replace(request, options=options)
        generation = self._model.submit(replace(request, is_one_off=True))
        self._running[generation] = _RunningLine(line, name, request.notes)

    def _collect(self) -> None:
        ended = [generation for generation in self._running if generation.is_over]
        for generation in ended:
            (line, name, notes), answer = self._running[generation], generation.answer
            if isinstance(error := answer.error, InputError):  # Its grammar met a dead end.
                self._model.observer.warn(refuse(line, self._results, str(error)))
                self._results.begun.pop(name, None)
            elif error:
                # After a pool's end or a repair, every further line would fail in the same way.
                is_lasting = isinstance(error, PoolError) or self._model.void
                if is_lasting or not isinstance(error, DeltafinError):
                    raise error
                self._leave(line, error)
            else:
                tower = {"tower": self._model.tower_edition} if generation.image_bytes else {}
                warnings = {"warnings": notes} if notes else {}
                self._results.add(line.key, tower | _naming(line) | result_of(answer) | warnings)
                self._results.begun.pop(name, None)
                self.totals.answered += 1
                self.totals.tokens += len(answer.output_ids)
            del self._running[generation]

    def _leave(self, line: BatchLine, error: DeltafinError) -> None:
        """For the next run."""
        self.totals.failed += 1
        self._write_journal()
        self._model.observer.warn(f"Line {line.number} is not done: {error}")

    def _write_journal(self) -> None:
        for generation, (_, name, _) in self._running.items():
            if ids := list(generation.answer.output_ids):
                self._results.begun[name] = Begun(ids, generation.answer.seed)
        self._results.write_journal()


def _digest(model_id: str, request: "Request") -> str:
    """A begun answer holds only for these. Journals store the digest, so its text must stay."""
    names = "max_new think_budget temperature top_p seed stop logprobs routes resume"
    options = ", ".join(f"{name}={getattr(request.options, name)!r}" for name in names.split())
    text = f"({model_id!r}, {request.keys}, Options({options}))" + " guided" * len(request.guides)
    if request.options.top_k > 0 or request.options.min_p:
        text += f" {request.options.top_k} {request.options.min_p}"
    return xxhash.xxh3_64_hexdigest(text.encode())


def _naming(line: BatchLine) -> dict[str, Any]:
    return {"line": line.number, "id": line.fields.get("id")}
