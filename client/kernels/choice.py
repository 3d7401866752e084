"""Picks the back end by what the machine can do, checks it, and says why."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels.backend import Backend
from deltafin.client.kernels.check import disagreement, results
from deltafin.client.kernels.formats import FORMATS, Variety, varieties
from deltafin.client.kernels.gpu_product import GpuProduct
from deltafin.client.kernels.gpu_queue import GpuQueue
from deltafin.client.kernels.kv_cache import PLAIN, KVSteps
from deltafin.client.kernels.metal_probe import Adoption, probe_adoption
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.upload import Upload
from deltafin.client.kernels.wiring import WIRING, Permit, permit_for
from deltafin.client.observer import Observer
from deltafin.daemon.settings import Settings
from deltafin.tiers.sizes import MIB
from deltafin.tiers.system.machine import usable_cores

MLX_CACHE = 128 * MIB
CUDA_CACHE = 512 * MIB
"""Of the device's memory. Every transfer takes a buffer, and a fresh one is slow to get."""
TEMPORARIES = 32 * MIB
"""Of a group of pending work. The plan's scratch has room for two, beside MLX's cache."""
USABLE = 0.95
"""Of Metal's working set. Beyond, MLX frees its cached buffers at every allocation."""
KV_GROWTH, KV_PADDING = 1024, 256
"""On Metal, so that few tokens need a buffer of a new size."""
GPU = mx.Device(mx.gpu)
EVERY_FORMAT = varieties(FORMATS, {})


@dataclass(frozen=True)
class Card:
    """A GPU with memory of its own."""

    free: int
    upload: Callable[[Array, MappedSlot], mx.array]


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str
    maps_writable: bool = False
    working_set: int | None = None
    """The most that Metal should wire, where it shares the system's memory."""
    adopts: bool = False
    pending: GpuQueue | None = None
    """On a GPU."""
    card: Card | None = None


class Buffers:
    """How Metal holds one model's buffers: wired, and kept for reuse. Elsewhere it does nothing."""

    def __init__(self, choice: Choice, settings: Settings, observer: Observer) -> None:
        self._is_on_metal, self._kept = choice.working_set is not None, 0
        self._permit: Permit | None = None
        if choice.working_set and choice.adopts:
            self._permit = permit_for(settings, choice.working_set, observer)

    def passing(self, is_prompt: bool) -> contextlib.AbstractContextManager[None]:
        if not self._is_on_metal:
            return contextlib.nullcontext()
        return WIRING.passing(self._permit, is_prompt)

    def keep_freed(self, size: int, at_most: bool = False) -> None:
        """So many bytes beyond MLX's usual cache, which each pass frees and the next one needs."""
        if self._is_on_metal and (size < self._kept if at_most else size > self._kept):
            self._kept = size
            mx.set_cache_limit(MLX_CACHE + size)
            if at_most:
                mx.clear_cache()
                WIRING.renew()

    def close(self) -> None:
        if self._permit:
            WIRING.stop()
        self.keep_freed(0, at_most=True)


def choose_backend(
    asked: str, observer: Observer, formats: Sequence[Variety] = EVERY_FORMAT
) -> Choice:
    """A fault in the product for a format that the model lacks does not cost it its back end."""
    # By default MLX keeps freed buffers until memory is full, outside any plan.
    mx.set_cache_limit(MLX_CACHE)
    reference = _reference()
    # On the CPU, compiling runs a C++ compiler for seconds, and gains nothing here.
    mx.disable_compile()
    expected = results(reference, formats)
    candidates = _candidates(asked)
    for failures, candidate in enumerate(candidates):
        if choice := candidate(observer):
            if candidate is _gpu:
                mx.enable_compile()
            if not (wrong := disagreement(choice.backend, expected, formats)):
                if choice.pending:
                    choice.pending.settle()
                mx.set_cache_limit(CUDA_CACHE if choice.card else MLX_CACHE)
                reason = "as asked" if asked == choice.backend.name else choice.reason
                return replace(choice, reason="as a fallback" if failures else reason)
            mx.disable_compile()
            name = f"{choice.backend.name} ({choice.backend.description})"
            observer.warn(f"The back end {name} is not used, because {wrong}: please report it.")
    return Choice(reference, "as a fallback" if candidates else "as asked")


def expected_backend(asked: str) -> Backend:
    """Like the one that will be chosen, for its sizes alone: a GPU's checks can take minutes."""
    for candidate in _candidates(asked):
        if candidate is _gpu:
            is_metal, product = mx.metal.is_available(), GpuProduct(lambda _: None)
            adopt, steps = (WIRING.adopt, _metal_steps()) if is_metal else (None, PLAIN)
            return MlxBackend(GPU, "", adopt, product, GpuQueue(TEMPORARIES), steps)
        if choice := candidate(Observer()):
            return choice.backend
    return _reference()


def gpu_kernel_faults() -> dict[str, str | None]:
    """For every variant of our kernel, why it is wrong, if it is. Without a GPU there are none."""
    if not _has_gpu():
        return {}
    with mx.stream(GPU):
        return GpuProduct.faults()


def _metal_steps() -> KVSteps:
    return KVSteps(KV_GROWTH, KV_PADDING, WIRING.renew)


def _has_gpu() -> bool:
    return mx.metal.is_available() or mx.cuda.is_available()


def _candidates(asked: str) -> list[Callable[[Observer], Choice | None]]:
    order = {"auto": (_gpu, _native), "mlx": (_gpu,), "native": (_native, _gpu)}[asked]
    return [candidate for candidate in order if _has_gpu() or candidate is not _gpu]


def _reference() -> Backend:
    return MlxBackend(mx.Device(mx.cpu), "on the CPU, which is slow")


def _native(observer: Observer) -> Choice | None:
    try:
        from deltafin.client.kernels.native_backend import NativeBackend
    except ImportError as error:
        observer.warn(
            f"The native kernels are missing ({error}), so MLX is used, which is far slower on "
            "a CPU: install a C compiler and Python's headers, then install Deltafin again."
        )
        return None
    return Choice(NativeBackend(usable_cores()), "since there is no GPU")


def _gpu(observer: Observer) -> Choice | None:
    try:
        device = mx.device_info(GPU)
    except RuntimeError as error:
        observer.warn(f"The GPU cannot be used ({error}).")
        return None
    name = device.get("device_name", "the GPU")
    product = GpuProduct(observer.warn)
    if not mx.metal.is_available():
        observer.inform("On its first use here, CUDA compiles kernels for a minute or two.")
        upload, pending = Upload(observer.warn), GpuQueue(CUDA_CACHE // 4)
        return Choice(
            MlxBackend(GPU, f"on {name} with CUDA", None, product, pending),
            "since there is a GPU",
            maps_writable=upload.mode is Adoption.WRITABLE,
            pending=pending,
            card=Card(int(device["free_memory"]), upload),
        )
    adoption = probe_adoption()
    if adoption is Adoption.NONE:
        observer.warn("Metal cannot use the daemon's memory in place, so weights are copied.")
    limit = device.get("max_recommended_working_set_size")
    wrap, pending = None if adoption is Adoption.NONE else WIRING.adopt, GpuQueue(TEMPORARIES)
    return Choice(
        MlxBackend(GPU, f"on {name} with Metal", wrap, product, pending, _metal_steps()),
        "since there is a GPU",
        maps_writable=adoption is Adoption.WRITABLE,
        working_set=int(USABLE * int(limit)) if limit else None,
        adopts=wrap is not None,
        pending=pending,
    )
