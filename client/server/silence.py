"""Closes connections whose clients have gone silent. uvicorn does so only between requests."""

from collections.abc import Iterable
from typing import Any


class Silences:
    """Or enough of them would use up the process's open files, and keep everyone else out."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._since: dict[Any, tuple[object, float]] = {}

    def close_overdue(self, connections: Iterable[Any], now: float) -> None:
        """`connections` are uvicorn's protocols."""
        before, self._since = self._since, {}
        for connection in list(connections):
            if (state := _waiting(connection)) is None:
                continue
            was, since = before.get(connection, (None, now))
            since = since if was == state else now
            self._since[connection] = state, since
            if now - since > self._limit_s:
                connection.transport.abort()


def _waiting(connection: Any) -> object | None:
    """Something that changes when the client does its part. None while it is the server's turn."""
    cycle, unsent = connection.cycle, connection.transport.get_write_buffer_size()
    is_between = cycle is None or cycle.response_complete
    return (cycle, unsent) if is_between or connection.flow.write_paused else None
