"""A dialect is one vendor's API: its routes, its error bodies and the header with its key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from deltafin.client.requests.spec import RequestSpec
from deltafin.client.server.bodies import Body, Query
from deltafin.client.server.errors import ApiError
from deltafin.client.server.output import Json, Output, to_json
from deltafin.client.server.served_model import ServedModel

OutputOf = Callable[[Any, Sequence[RequestSpec], ServedModel], Output]
"""The writer of the reply to a body, of the route's own kind, and to its specs."""
ResultOf = Callable[[Any, ServedModel], Json]


@dataclass(frozen=True)
class Dialect:
    routes: Mapping[str, tuple[type[Body], OutputOf]]
    """By path, those that generate."""
    error_json: Callable[[ApiError], Json]
    key_of: Callable[[Headers], str]
    wrong_key: Callable[[], ApiError]
    queries: Mapping[str, tuple[type[Query], ResultOf]] = field(default_factory=dict)
    """Those that are answered at once."""
    header: str | None = None
    """By which its clients are known on the paths that all dialects have."""

    @property
    def paths(self) -> list[str]:
        return [*self.routes, *self.queries]

    def error_response(self, error: ApiError) -> Response:
        body = to_json(self.error_json(error))
        return Response(body, error.status, error.headers, "application/json")


def bearer_of(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
