"""Lets an answer that is being stored go on after its terminal has closed."""

import contextlib
import errno
import os
import signal
import stat
from collections.abc import Iterator
from typing import TextIO


class HangUp:
    is_survived = False
    has_come = False

    @classmethod
    @contextlib.contextmanager
    def survived(cls) -> Iterator[None]:
        before = signal.signal(signal.SIGHUP, lambda *_: cls._leave_terminal())
        was_survived, cls.is_survived = cls.is_survived, True
        try:
            yield
        finally:
            cls.is_survived = was_survived
            # The shell passes on a second one, which must not break off the saving.
            signal.signal(signal.SIGHUP, signal.SIG_IGN if cls.has_come else before)

    @classmethod
    @contextlib.contextmanager
    def writing(cls, stream: TextIO, is_terminal: bool) -> Iterator[None]:
        """A write can fail before the signal has come, and so can one to a `tee` that it ended."""
        try:
            yield
        except OSError as error:
            is_its_doing = cls.has_come or (is_terminal and error.errno == errno.EIO)
            if not (cls.is_survived and is_its_doing):
                raise
            cls._leave_terminal()
            _discard(stream.fileno())

    @classmethod
    def _leave_terminal(cls) -> None:
        """Output to a file goes on, and so does that to a pipe, whose reader may have `nohup`."""
        cls.has_come = True
        for descriptor in range(3):
            with contextlib.suppress(OSError):
                if stat.S_ISCHR(os.fstat(descriptor).st_mode):  # `isatty` fails by now.
                    _discard(descriptor)


def _discard(descriptor: int) -> None:
    with open(os.devnull, "r+b") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), descriptor)
