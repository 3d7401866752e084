"""Stores an answer while it grows, on a thread, since a prompt may take an hour."""

import threading
import time
from collections.abc import Callable

from deltafin.client.conversations.locks import AnswerLock
from deltafin.client.conversations.records import Turn
from deltafin.tiers.errors import StoreError

LOOK_EVERY_S = 0.1
WRITE_EVERY_S = 1.0
WRITE_RATE = 200_000
"""Characters a second. A turn is written whole, so a very long one is written less often."""


class TurnRecorder:
    def __init__(
        self,
        lock: AnswerLock,
        turn: Callable[[], Turn],
        store: Callable[[Turn], bool],
        warn: Callable[[str], None],
    ) -> None:
        """`store` gives False if the conversation has been deleted."""
        self._lock, self._turn, self._store, self._warn = lock, turn, store, warn
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, stored_tokens: int, stop: Callable[[], object]) -> None:
        """It calls `stop` if another process asks for that, or deletes the conversation."""
        self._thread = threading.Thread(
            target=self._record, args=(stored_tokens, stop), name="deltafin-recorder", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Nothing is written after it returns."""
        self._is_over.set()
        if self._thread:
            self._thread.join()

    def _record(self, stored_tokens: int, stop: Callable[[], object]) -> None:
        due, has_warned = 0.0, False
        while not self._is_over.wait(LOOK_EVERY_S):
            if self._lock.is_stop_asked:
                stop()
            if time.monotonic() < due or (turn := self._turn()).tokens == stored_tokens:
                continue
            size = len(turn.question) + len(turn.text) + len(turn.reasoning)
            due = time.monotonic() + max(WRITE_EVERY_S, size / WRITE_RATE)
            try:
                if not self._store(turn):
                    stop()
                stored_tokens = turn.tokens
            except StoreError as error:
                if not has_warned:
                    self._warn(f"The answer so far is not stored, but goes on. {error}")
                has_warned = True
