"""The doctor's checks. As a program, it runs one and writes down what it found."""

import contextlib
import faulthandler
import importlib
import json
import os
import resource
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from deltafin.client.control.launch import DELTAFIND, ask_daemon
from deltafin.client.control.server_records import background_server
from deltafin.client.control.service import Service, installed_service, possible_service
from deltafin.client.control.service_files import SERVER
from deltafin.client.diagnostics.doctor import FINDINGS
from deltafin.client.diagnostics.finding import REPORT_IT, Finding, Warnings, from_sentence
from deltafin.client.mlx_lm_import import import_mlx_lm, import_only_its_models
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.settings import Settings, find_home, load_settings, require_true_float32
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.memory import shared_memory
from deltafin.tiers.sizes import GIB, MIB, format_size
from deltafin.tiers.system import machine

SEGMENT = 128 * MIB  # More than a container's /dev/shm often holds.
FEWEST_FILES = 1024


def check_settings(settings: Settings, scratch: Path) -> Iterator[Finding]:
    try:
        settings = load_settings()
    except DeltafinError as error:
        yield Finding("failed", str(error), "Correct it. The other checks use the defaults.")
        return
    root, defaults = settings.home.root, vars(Settings(settings.home))
    changed = (
        f"{name} = {'***' if name == 'api_key' else value}"
        for name, value in vars(settings).items()
        if value != defaults[name] and name != "warnings"
    )
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        yield Finding("ok", f"The home is {root}, with {', '.join(changed) or 'the defaults'}.")
    else:
        remedy = "Plug in its drive, or set DELTAFIN_HOME to a folder of your own."
        yield Finding("failed", f"The home {root} cannot be written to.", remedy)
    for warning in settings.warnings:
        yield Finding("warning", warning, "Correct or remove it.")


def check_backend(settings: Settings, scratch: Path) -> Iterator[Finding]:
    try:
        from deltafin.client.kernels.choice import choose_backend
    except ImportError as error:
        remedy = (
            "Install Deltafin again. MLX needs Apple silicon and an arm64 Python, or glibc 2.35."
        )
        yield Finding("failed", f"MLX cannot be loaded ({error}).", remedy)
        return
    warnings = Warnings()
    choice = choose_backend(settings.backend, warnings)
    detail = f"{choice.backend.name}, {choice.backend.description} ({choice.reason})."
    if choice.working_set:
        detail += f" Of its working set, {format_size(choice.working_set)} can be used."
    yield Finding("ok", detail + " It maps slots as writable." * choice.maps_writable)
    yield from warnings.findings


def check_gpu_kernels(settings: Settings, scratch: Path) -> Iterator[Finding]:
    from deltafin.client.kernels.choice import gpu_kernel_faults

    faults = gpu_kernel_faults()
    for name, fault in faults.items():
        if fault:
            detail = f"The variant {name} is not used, because {fault}."
            yield Finding("failed", detail, f"MLX's slower product takes over. {REPORT_IT}")
    if not faults:
        yield Finding("ok", "There is no GPU.")
    elif not any(faults.values()):
        yield Finding("ok", f"All {len(faults)} variants of the GPU's kernel agree with float64.")


def check_memory(settings: Settings, scratch: Path) -> Iterator[Finding]:
    name = f"/deltafin-doctor-{secrets.token_hex(4)}"
    with contextlib.closing(shared_memory.Segment(name, SEGMENT)) as segment:
        shared = shared_memory.attach(segment.address, name, SEGMENT)
        for mark in (secrets.token_bytes(8), secrets.token_bytes(8)):
            segment.view[-8:] = mark
            if shared[-8:] != mark:
                yield Finding("failed", "Shared memory does not show what is written.", REPORT_IT)
                return
        how = "" if segment.address == name else ", outside /dev/shm, which is small or closed"
    yield Finding("ok", f"Shared memory works{how}.")
    if (free := machine.read_memory().available) < 2 * GIB:
        yield Finding("warning", f"Only {format_size(free)} is free.", "Close other programs.")
    machine.raise_file_limit()
    if 0 <= (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < FEWEST_FILES:
        detail = f"Only {files} files may be open, and each segment takes one."
        yield Finding("warning", detail, "Raise the hard limit (`ulimit -Hn`) to 4096.")


def check_service(settings: Settings, scratch: Path) -> Iterator[Finding]:
    service = installed_service(settings.home)
    if service is None:
        offer = " `deltafind install` adds it." * bool(possible_service(settings.home))
        yield Finding("ok", f"Not installed, so clients start the daemon.{offer}")
        return
    service.check_manager()
    address = find_daemon(settings.home)
    yield from _check_installed(service, "install", bool(address and not address.is_service))
    if service := installed_service(settings.home, SERVER):
        server = background_server(settings.home)
        is_displaced = bool(server and server.mode != "service")
        yield from _check_installed(service, "install --serve", is_displaced)


def _check_installed(service: Service, install: str, is_displaced: bool) -> Iterator[Finding]:
    again = f"Run `deltafind {install}` again."
    if not (command := service.command()):
        yield Finding("failed", f"{service.file} is damaged.", again)
    elif (release := _release_of(command[0])) != RELEASE:
        has = f"has release {release}, not {RELEASE}" if release else "is gone or lacks Deltafin"
        yield Finding("failed", f"It runs {command[0]}, which {has}.", again)
    elif error := service.last_error():
        yield Finding("warning", f"Its last start failed: {error}", f"Mend that. {again}")
    elif is_displaced:
        other = f"another {service.role.noun} runs in its place"
        yield Finding("warning", f"It is installed, but {other}.", again)
    else:
        yield Finding("ok", f"{service.name} under {service.manager}, logging to {service.log}.")


def _release_of(python: str) -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = [python, *DELTAFIND[1:], "--version"]
        return subprocess.check_output(command, text=True, errors="replace").strip()
    return ""


def check_daemon(settings: Settings, scratch: Path) -> Iterator[Finding]:
    started = time.monotonic()
    if report := ask_daemon(settings.home):
        used, budget = format_size(report.memory_used), format_size(report.memory_budget)
        took = f"{1000 * (time.monotonic() - started):.0f} ms"
        yield Finding("ok", f"It answers in {took}, and uses {used} of {budget}.")
    else:
        yield Finding("ok", "Not running. A client starts it.")


def _imported(module: str, name: str) -> Callable[[Settings, Path], Iterator[Finding]]:
    """A library that fails to load must fail only the checks that need it."""
    return lambda *given: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*given)


_CHECKS: dict[str, Callable[[Settings, Path], Iterator[Finding]]] = {
    "settings": check_settings,
    "backend": check_backend,
    "gpu": check_gpu_kernels,
    "direct-io": _imported("store_checks", "check_direct_io"),
    "memory": check_memory,
    "drives": _imported("store_checks", "check_drives"),
    "hub": _imported("store_checks", "check_hub"),
    "service": check_service,
    "daemon": check_daemon,
    "model": _imported("tiny_model", "check_granite"),
    "k3": _imported("tiny_model", "check_k3"),
}


def run_check(name: str, scratch: Path) -> list[Finding]:
    require_true_float32()
    # These two compare with stock mlx-lm, and so need all of it.
    import_mlx_lm() if name in ("model", "k3") else import_only_its_models()
    findings: list[Finding] = []
    try:
        settings = Settings(find_home())
        with contextlib.suppress(DeltafinError):  # The check of the settings reports it.
            settings = load_settings()
        findings.extend(_CHECKS[name](settings, scratch))
    except DeltafinError as error:
        findings.append(from_sentence("failed", str(error)))
    return findings


if __name__ == "__main__":
    faulthandler.enable()
    folder = Path(sys.argv[2])
    found = json.dumps(msgspec.to_builtins(run_check(sys.argv[1], folder)), ensure_ascii=False)
    (folder / FINDINGS).write_text(found, "utf-8", "replace")  # A path need not be UTF-8.
    os._exit(0)  # A thread may still hang on a drive.
