"""Picks the back end by what the machine can do, checks it, and says why."""

from dataclasses import dataclass, replace

import mlx.core as mx

from deltafin.client.kernels.adoption import Adoption, adopt, probe_adoption
from deltafin.client.kernels.backend import Backend
from deltafin.client.kernels.check import disagreement, results
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.observer import Observer
from deltafin.tiers.machine import usable_cores
from deltafin.tiers.sizes import MIB

MLX_CACHE = 128 * MIB
GPU = mx.Device(mx.gpu)


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str
    maps_writable: bool = False
    working_set: int | None = None
    """The most that Metal should wire, where it shares the system's memory."""


def choose_backend(asked: str, observer: Observer, int8: bool = True) -> Choice:
    """Without `int8`, a fault in that product does not cost the model its back end."""
    # By default MLX keeps freed buffers until memory is full, outside any plan.
    mx.set_cache_limit(MLX_CACHE)
    has_gpu = mx.metal.is_available() or mx.cuda.is_available()
    reference = MlxBackend(mx.Device(mx.cpu), "on the CPU, which is slow")
    # On the CPU, compiling runs a C++ compiler for seconds, and gains nothing here.
    mx.disable_compile()
    expected = results(reference, int8)
    order = {"auto": (_gpu, _native), "mlx": (_gpu,), "native": (_native, _gpu)}[asked]
    candidates = [candidate for candidate in order if has_gpu or candidate is not _gpu]
    for failures, candidate in enumerate(candidates):
        if choice := candidate(observer):
            if candidate is _gpu:
                mx.enable_compile()
            if not (wrong := disagreement(choice.backend, expected, int8)):
                reason = "as asked" if asked == choice.backend.name else choice.reason
                return replace(choice, reason="as a fallback" if failures else reason)
            mx.disable_compile()
            name = f"{choice.backend.name} ({choice.backend.description})"
            observer.warn(f"The back end {name} is not used, because {wrong}: please report it.")
    return Choice(reference, "as a fallback" if candidates else "as asked")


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
    if not mx.metal.is_available():
        observer.inform("On its first use here, CUDA compiles kernels for a minute or two.")
        return Choice(MlxBackend(GPU, f"on {name} with CUDA"), "since there is a GPU")
    adoption = probe_adoption()
    if adoption is Adoption.NONE:
        observer.warn("Metal cannot use the daemon's memory in place, so weights are copied.")
    limit = device.get("max_recommended_working_set_size")
    return Choice(
        MlxBackend(GPU, f"on {name} with Metal", None if adoption is Adoption.NONE else adopt),
        "since there is a GPU",
        maps_writable=adoption is Adoption.WRITABLE,
        working_set=int(limit) if limit else None,
    )
