"""The generating thread. It loads the model too, since MLX's streams belong to a thread."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from deltafin.client.model import Model, load_with
from deltafin.client.observer import Observer
from deltafin.client.server.limits import Limits
from deltafin.client.server.served_model import ServedModel
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import DeltafinError

PAUSE_S = 0.5


class ModelThread:
    def __init__(self, settings: Settings, limits: Limits, observer: Observer) -> None:
        """Returns when the model is loaded, or raises as `load` does."""
        self._limits, self._observer = limits, observer
        self.is_alive = True
        self.on_end: Callable[[], None] = lambda: None
        self._stopping = threading.Event()
        loaded: Future[ServedModel] = Future()
        self._thread = threading.Thread(
            target=self._live, args=(settings, loaded), name="deltafin-generating", daemon=True
        )
        self._thread.start()
        self.served = loaded.result()

    def close(self) -> None:
        """Waits for the pass under way, which a cancelled generation leaves within a layer."""
        self._stopping.set()
        self._thread.join()

    def _live(self, settings: Settings, loaded: "Future[ServedModel]") -> None:
        try:
            with load_with(settings, self._observer) as model:
                loaded.set_result(ServedModel(model, self._limits.think_budget))
                self._generate(model)
        except BaseException as error:
            if loaded.done():
                self._observer.warn(f"The generating thread has died.\n{traceback.format_exc()}")
            else:
                loaded.set_exception(error)
        finally:
            self.is_alive = False
            self.on_end()

    def _generate(self, model: Model) -> None:
        while not self._stopping.is_set():
            try:
                model.step(PAUSE_S)
            except DeltafinError as error:
                # Between passes, as when the daemon is gone. The next request starts another.
                self._observer.warn(str(error))
                self._stopping.wait(PAUSE_S)
