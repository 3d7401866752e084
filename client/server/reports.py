"""What the server tells of its work: a line in the log for each request, and /metrics."""

import time
from collections.abc import Collection, Sequence
from functools import partial
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltafin.client.decoding.answer import Answer
from deltafin.client.observer import Observer
from deltafin.client.server.models import ServedModels

OUTCOME = "deltafin.outcome"
"""The key in a request's scope for how it ended, in words."""
_POLLED = "/health", "/metrics"
_SECONDS = 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000
_TOTALS = {
    "prompt_tokens": "Of prompts, computed",
    "cached_tokens": "Of prompts, spared by saved state",
    "generated_tokens": "Of answers",
    "drafted_tokens": "Proposed by drafts",
    "accepted_tokens": "Of those, right",
    "prompt_seconds": "Until answers' first tokens. A shared pass counts for each",
    "decode_seconds": "After that",
}
_GAUGES = {
    "running": "Answers under way",
    "queued": "Answers that wait",
    "parked": "Answers whose clients have hung up",
    "parked_bytes": "The memory that those hold",
}


class Metrics:
    def __init__(self, models: ServedModels) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="deltafin", registry=self.registry)
        gauge = partial(Gauge, namespace="deltafin", registry=self.registry)
        histogram = partial(Histogram, namespace="deltafin", registry=self.registry)
        self.requests = counter("requests", "Ended", ["route", "status"])
        self.seconds = histogram("request_seconds", "Until they end", ["route"], buckets=_SECONDS)
        self._totals = {name: counter(name, text) for name, text in _TOTALS.items()}
        self._bytes = counter("weight_bytes", "Used by answers", ["tier"])
        for name, text in _GAUGES.items():
            gauge(name, text).set_function(partial(lambda key: models.figures()[key], name))
        models.on_done = self._count

    def _count(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            stats = answer.stats
            tokens = len(answer.prompt_ids) - stats.cached_tokens, stats.cached_tokens
            drafts = len(answer.output_ids), stats.drafted, stats.accepted
            amounts = *tokens, *drafts, stats.prefill_s, stats.decode_s
            for total, amount in zip(self._totals.values(), amounts, strict=True):
                total.inc(amount)
            for tier, size in stats.bytes.items():
                self._bytes.labels(tier).inc(size)


class RequestLog:
    def __init__(
        self, app: ASGIApp, observer: Observer, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._observer, self._metrics, self._routes = app, observer, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            await self._app(scope, receive, send)
            return
        started, statuses = time.monotonic(), list[int]()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                statuses.append(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception:
            statuses.append(500)
            raise
        finally:
            # As nginx has it, for a client that left before any status.
            self._tell(scope, statuses[0] if statuses else 499, time.monotonic() - started)

    def _tell(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        # A client's words must not forge a line, or drive the terminal.
        outcome = "".join(c if c.isprintable() else " " for c in scope.get(OUTCOME, "")[:400])
        line = f"{scope['method']:.20} {quote(scope['path'][:100])} {status} in {seconds:.1f} s"
        self._observer.inform(f"{line}: {outcome}" if outcome else f"{line}.")


def outcome_of(answers: Sequence[Answer], is_repeat: bool) -> str:
    made = sum(len(answer.output_ids) for answer in answers)
    if is_repeat:
        return f"{made:,} tokens, as answered before."
    prompt = sum(len(answer.prompt_ids) for answer in answers)
    cached = sum(answer.stats.cached_tokens for answer in answers)
    first_s = max(answer.stats.prefill_s for answer in answers)
    rest_s = max(answer.stats.decode_s for answer in answers)
    calls = sum(len(answer.tool_calls) for answer in answers)
    endings = sorted({str(answer.finish_reason) for answer in answers})
    return (
        f"{prompt:,} tokens of prompt ({cached:,} reused) in {first_s:.1f} s, {made:,} new in "
        f"{rest_s:.1f} s, {', '.join(endings)}{f', {calls} called' * bool(calls)}."
    )
