"""Who is making a conversation's answer. That process holds a file's lock, until it ends."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from deltafin.tiers.errors import StoreError, explained
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import private_folder
from deltafin.tiers.system.locks import is_locked, try_lock

TRIES, PAUSE_S = 20, 0.01
"""Whoever looks whether a lock is held holds it for a moment."""


class AnswerLock:
    def __init__(self, file: BinaryIO | None, on_release: Callable[[], object]) -> None:
        self.file, self._on_release = file, on_release
        self.was_told_to_stop = False

    @property
    def is_stop_asked(self) -> bool:
        """Another process asks by lengthening the file, which takes no room."""
        return self.was_told_to_stop or bool(self.file and os.fstat(self.file.fileno()).st_size)

    def release(self) -> None:
        on_release, self._on_release = self._on_release, lambda: None
        with contextlib.suppress(OSError):
            on_release()
        self.hand_over()

    def hand_over(self) -> None:
        """Leaves it to a child that has inherited the file."""
        file, self.file, self._on_release = self.file, None, lambda: None
        if file:
            file.close()


class AnswerLocks:
    def __init__(self, home: Home | None) -> None:
        """Without a home, they hold only within this process."""
        self._home = home
        self._own: dict[str, AnswerLock] = {}

    def take(self, conversation: str) -> AnswerLock | None:
        """None if another has it."""
        if not self._home:
            lock = AnswerLock(None, lambda: self._own.pop(conversation))
            return lock if self._own.setdefault(conversation, lock) is lock else None
        path = self._home.answers / conversation
        try:
            self._home.prepare()
            private_folder(path.parent)
            for _ in range(TRIES):
                if file := _take_file(path):
                    return AnswerLock(file, path.unlink)
                time.sleep(PAUSE_S)
        except OSError as error:
            raise StoreError(explained(error)) from error
        return None

    def inherit(self, conversation: str, descriptor: int) -> AnswerLock:
        assert self._home
        os.set_inheritable(descriptor, False)
        file = os.fdopen(descriptor, "a+b", buffering=0)
        return AnswerLock(file, (self._home.answers / conversation).unlink)

    def is_taken(self, conversation: str) -> bool:
        if not self._home:
            return conversation in self._own
        return is_locked(self._home.answers / conversation)

    def ask_to_stop(self, conversation: str) -> None:
        if lock := self._own.get(conversation):
            lock.was_told_to_stop = True
        elif self._home:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(self._home.answers / conversation, 1)

    def stop(self, conversation: str, patience_s: float) -> bool:
        """Gives whether the answer has ended within that time."""
        self.ask_to_stop(conversation)
        deadline = time.monotonic() + patience_s
        while self.is_taken(conversation):
            if time.monotonic() > deadline:
                return False
            time.sleep(PAUSE_S)
        return True


def _take_file(path: Path) -> BinaryIO | None:
    if not (file := try_lock(path)):
        return None
    with contextlib.ExitStack() as stack:
        stack.enter_context(file)
        status = os.fstat(file.fileno())
        if not status.st_nlink:  # Its last holder deleted it after it was opened here.
            return None
        if status.st_size:
            file.truncate(0)
        stack.pop_all()
    return file
