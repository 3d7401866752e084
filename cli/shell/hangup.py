"""Lets an answer that is being stored go on after its terminal has closed."""

import contextlib
import errno
import os
import signal
from collections.abc import Iterator


class HangUp:
    is_survived = False
    has_come = False

    @classmethod
    @contextlib.contextmanager
    def survived(cls) -> Iterator[None]:
        before = signal.signal(signal.SIGHUP, lambda *_: cls._leave_terminal())
        cls.is_survived = True
        try:
            yield
        finally:
            cls.is_survived = False
            # The shell passes on a second one, which must not break off the saving.
            signal.signal(signal.SIGHUP, signal.SIG_IGN if cls.has_come else before)

    @classmethod
    @contextlib.contextmanager
    def writing(cls, is_terminal: bool) -> Iterator[None]:
        """A write can fail before the signal has come, and so can one to a `tee` that it ended."""
        try:
            yield
        except OSError as error:
            is_its_doing = cls.has_come or (is_terminal and error.errno == errno.EIO)
            if not (cls.is_survived and is_its_doing):
                raise
            cls._leave_terminal()

    @classmethod
    def _leave_terminal(cls) -> None:
        """Output to a file goes on."""
        cls.has_come = True
        with open(os.devnull, "r+b") as nothing:  # noqa: PTH123
            for descriptor in range(3):
                if not os.path.isfile(descriptor):  # noqa: PTH113
                    os.dup2(nothing.fileno(), descriptor)
