"""Keeps Metal's long-lived buffers, above all the adopted slots, in its residency set.

Without that, Metal wires a buffer anew after each idle second. But buffers that come and go in a
residency set have panicked Macs. MLX puts every buffer in that fits under its limit, so the limit
is set between passes to what lives then, and ballast takes the room that is left.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from deltafin.client.arrays import Array
from deltafin.client.kernels.metal_probe import adopt
from deltafin.client.observer import Observer
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sizes import MIB
from deltafin.tiers.system.crash_mark import CrashMark, has_crashed

SLACK = 32 * MIB
"""For MLX's heap and for Metal's rounding of each buffer, which MLX does not report."""
SMALLEST_BUFFER = 256  # Smaller ones lie in the heap.
GROWTH, AGAIN_S = 1.125, 10.0
"""New slots join once they have grown the set by this much, or else after so long."""
IDLE_S, CALM_S, TEND_S = 60.0, 20.0, 0.5


@dataclass
class Permit:
    """One model's leave to wire."""

    marks: Path
    most: int
    warn: Callable[[str], None]
    is_void: bool = False


def permit_for(settings: Settings, most: int, observer: Observer) -> Permit | None:
    if not settings.wire:
        return None
    marks = settings.home.wired
    if has_crashed(marks):
        observer.warn(
            "This machine restarted uncleanly while the cache was wired, so wiring is off and "
            f'answers may be slower: delete {marks} to try it again, or set wire = "off".'
        )
        return None
    observer.inform(
        "Wiring: from macOS 15 on, the cache stays wired for the GPU while it is in use; "
        "DELTAFIN_WIRE=off turns that off."
    )
    return Permit(marks, most, observer.warn)


class Wiring:
    """The limit belongs to the process, and must not change while any of its passes runs."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._passes = 0
        self._adopted = self._wired = 0
        """Bytes of the slots that were ever adopted: by now, and by the last wiring."""
        self._size = 0
        self._has_shrunk = self._is_stale = False
        self._wired_at = self._used_at = self._calm_from = -math.inf
        self._mark: CrashMark | None = None
        self._ballast: list[mx.array] = []

    def adopt(self, slot: Array) -> mx.array | None:
        if (wrapped := adopt(slot)) is not None:
            self._adopted += slot.nbytes
            # A slot goes when the daemon takes its segment back. That can be on any thread.
            weakref.finalize(slot, setattr, self, "_has_shrunk", True).atexit = False
        return wrapped

    def renew(self) -> None:
        """Members of the set may be freed, and short-lived buffers would take their room."""
        self._is_stale = True

    @contextlib.contextmanager
    def passing(self, permit: Permit | None, is_prompt: bool = False) -> Iterator[None]:
        """The block must leave the GPU with nothing to do."""
        # A prompt's many buffers push those of an earlier request out of MLX's cache.
        self._is_stale, self._used_at = self._is_stale or is_prompt, self._clock()
        self.tend(permit)
        with self._lock:
            self._passes += 1
        self._is_stale |= is_prompt
        try:
            yield
        finally:
            with self._lock:
                self._passes, self._used_at = self._passes - 1, self._clock()
        self.tend(permit)
        if self._is_stale and not self._mark:
            # A full cache keeps its useless buffers, and drops those that each token needs again.
            self._is_stale = False
            mx.clear_cache()

    def tend(self, permit: Permit | None = None) -> None:
        with self._lock:
            if self._passes:
                return
            now, has_shrunk, self._has_shrunk = self._clock(), self._has_shrunk, False
            if self._mark and has_shrunk:
                self._calm_from = now + CALM_S
            if now < self._calm_from or now > self._used_at + IDLE_S:
                self._unwire()
            elif permit and not permit.is_void and self._is_due(now):
                self._wire(permit, now)

    def stop(self) -> None:
        """A model closes. The next pass of any other wires anew."""
        with self._lock:
            if not self._passes:
                self._unwire()

    def _is_due(self, now: float) -> bool:
        if self._is_stale or not self._mark:
            return self._adopted > 0
        new = self._adopted - self._wired
        return new > (0 if now > self._wired_at + AGAIN_S else (GROWTH - 1) * self._size)

    def _wire(self, permit: Permit, now: float) -> None:
        if not self._mark:
            try:
                mark = self._mark = CrashMark(permit.marks)
            except (OSError, StoreError) as error:
                permit.is_void = True
                permit.warn(f"The cache is not wired, since that cannot be recorded ({error}).")
                return
            threading.Thread(target=self._watch, args=(mark,), daemon=True).start()
        mx.synchronize()
        self._ballast = []
        mx.clear_cache()
        self._size = min(mx.get_active_memory() + SLACK, permit.most)
        self._wired, self._wired_at, self._is_stale = self._adopted, now, False
        mx.set_wired_limit(self._size)
        # Each piece joins if it fits, so halves fill any room up to the slack.
        size = SLACK
        while (size := size // 2) >= SMALLEST_BUFFER:
            self._ballast.append(mx.zeros(size, mx.uint8))
            mx.eval(self._ballast[-1])

    def _unwire(self) -> None:
        if self._mark:
            mx.set_wired_limit(0)
            self._ballast, mark, self._mark = [], self._mark, None
            mark.remove()

    def _watch(self, mark: CrashMark) -> None:
        while self._mark is mark:
            time.sleep(TEND_S)
            self.tend()


WIRING = Wiring()
