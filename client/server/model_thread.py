"""One model's generating thread. It loads the model too, since MLX's streams belong to a thread."""

import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from deltafin.client.mlx_lock import MlxLock, computing
from deltafin.client.model import Model
from deltafin.client.observer import Observer
from deltafin.client.server.errors import stopping_error
from deltafin.tiers.errors import DeltafinError

PAUSE_S = 0.5

_spare: list[SimpleQueue[Callable[[], None]]] = []
"""Threads are used again, since MLX keeps a worker for each that has ever had a stream."""


class ModelThread:
    model: Model
    """From when `loaded` is done, until the thread is stopped."""

    def __init__(self, load: Callable[[], Model], lock: MlxLock, observer: Observer) -> None:
        self._observer = observer
        self.is_alive = True
        self.on_end: Callable[[], None] = lambda: None
        self.loaded: Future[None] = Future()
        """Raises as `load` does."""
        self.loaded.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._stopping, self._ended = threading.Event(), threading.Event()
        self._compiles: bool | None = None
        _start(partial(self._live, load, lock))

    def stop(self) -> None:
        """A load is given up. A cancelled generation leaves its pass within a layer."""
        self._stopping.set()

    def close(self) -> None:
        """Returns when the model's memory is free."""
        self.stop()
        self._ended.wait()

    def _live(self, load: Callable[[], Model], lock: MlxLock) -> None:
        lock.join(self._begin_turn)
        failure = None
        try:
            self._serve(load)
        except BaseException as error:
            if self.loaded.done():
                self._observer.warn(f"The generating thread has died.\n{traceback.format_exc()}")
            else:
                failure = error
                _clear_frames(error)
        self.is_alive = False
        try:
            self.on_end()
            self.on_end = lambda: None
            vars(self).pop("model", None)
            lock.join(lambda: None)
            with computing():
                _free_memory()
        finally:
            self._ended.set()
            if failure:
                self.loaded.set_exception(failure)

    def _serve(self, load: Callable[[], Model]) -> None:
        with computing():
            self.model = model = load()
            self._compiles = model.info.is_on_gpu
        try:
            self.loaded.set_result(None)
            while not self._stopping.is_set():
                try:
                    model.step(PAUSE_S)
                except DeltafinError as error:
                    # Between passes, as when the daemon is gone. The next request starts another.
                    self._observer.warn(str(error))
                    self._stopping.wait(PAUSE_S)
        finally:
            with computing():
                model.close()

    def _begin_turn(self) -> None:
        if self._compiles is not None:
            import mlx.core as mx

            # As its back end was chosen. Another model's load may have chosen otherwise.
            (mx.enable_compile if self._compiles else mx.disable_compile)()
        elif self._stopping.is_set():
            raise stopping_error()


def _start(job: Callable[[], None]) -> None:
    def work() -> None:
        while True:
            jobs.get()()
            _spare.append(jobs)

    if _spare:
        jobs = _spare.pop()
    else:
        jobs = SimpleQueue()
        threading.Thread(target=work, name="deltafin-generating", daemon=True).start()
    jobs.put(job)


def _free_memory() -> None:
    import mlx.core as mx  # Not at the top, since its settings must come first.

    gc.collect()  # The layers' modules refer to each other.
    mx.clear_cache()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Or glibc keeps what the tokenizer took.


def _clear_frames(error: BaseException | None) -> None:
    """They would keep half a model in memory for as long as the error lives."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
