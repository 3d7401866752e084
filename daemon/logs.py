"""The daemon's logs, which rotate."""

import contextlib
import faulthandler
import logging
import os
import sys
from collections.abc import Iterator
from logging.handlers import RotatingFileHandler
from pathlib import Path

LOG_BYTES = 5_000_000
OLDER_LOGS = 2


def rotating(path: Path) -> logging.Handler:
    return _Log(path, maxBytes=LOG_BYTES, backupCount=OLDER_LOGS, encoding="utf-8", delay=True)


class _Log(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A line that the disk does not take is dropped, and the next one is tried."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


class StandardErrorLog(_Log):
    """A log that is also standard error, so that it shows a crash that Python cannot catch."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=LOG_BYTES, backupCount=OLDER_LOGS, encoding="utf-8")
        self._take_standard_error()
        faulthandler.enable(2)

    def doRollover(self) -> None:
        super().doRollover()
        self._take_standard_error()

    def _take_standard_error(self) -> None:
        assert self.stream
        os.dup2(self.stream.fileno(), 2)


@contextlib.contextmanager
def logging_to(*handlers: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("deltafin")
    logger.setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()
