"""Makes Ctrl-C prompt where a KeyboardInterrupt would be late or lost."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

INTERRUPTED = 130
GRACE_S = 0.5


@contextlib.contextmanager
def exit_on_interrupt(last_words: Callable[[], None], at_once: bool) -> Iterator[None]:
    """Ends the process if Ctrl-C comes during a long native call, such as a GPU's compiler.

    With `at_once` it always does, since a library that is being imported can swallow the
    exception. Nothing needs cleaning up: the daemon sees the client's lock come free.
    """
    heard, leaving = threading.Event(), threading.Lock()

    def leave() -> None:
        if leaving.acquire(blocking=False):
            with contextlib.suppress(Exception):
                if os.isatty(2):
                    os.write(2, b"\x1b[?25h\n")  # A progress bar hides the cursor.
                last_words()
            os._exit(INTERRUPTED)

    def handle(*_: object) -> None:
        heard.set()
        if at_once:
            leave()
        raise KeyboardInterrupt

    def watch() -> None:
        with os.fdopen(reader, "rb", buffering=0) as signals:
            while number := signals.read(1):
                if number[0] == signal.SIGINT and not heard.wait(GRACE_S):
                    leave()

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=watch, daemon=True).start()
    before = signal.signal(signal.SIGINT, handle)
    descriptor_before = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        heard.set()
        signal.set_wakeup_fd(descriptor_before)
        signal.signal(signal.SIGINT, before)
        os.close(writer)
