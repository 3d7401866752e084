"""The doctor's checks of where weights come from: the drives and the hub."""

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from deltafin.client.control.jobs import open_request
from deltafin.client.control.service_files import PROXIES
from deltafin.client.control.store_status import StatusReader
from deltafin.client.diagnostics.finding import NETWORK, Finding, from_sentence
from deltafin.daemon.settings import Settings, daemon_environment
from deltafin.tiers.drives import speed, volumes
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.errors import StoreError
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES, REVISIONS, Origin, short_name
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.direct_io import ALIGNMENT, DirectFile
from deltafin.tiers.system.files import PARTIAL


def check_direct_io(settings: Settings, scratch: Path) -> Iterator[Finding]:
    drives = DriveSet(settings.home, is_writer=False)
    drives.look()
    usable = [drive for drive in drives.all if drive.state == "ok"]
    if not usable:
        yield Finding("warning", "No drive takes a sample file.", "See the check of the drives.")
    for drive in usable:
        try:
            yield _try_direct(drive.name, volumes.existing(drive.root))
        except OSError as error:
            detail = f"{drive.name} cannot write and read a sample ({error.strerror})."
            yield Finding("failed", detail, "Check its permissions, its room and its cable.")


def _try_direct(name: str, folder: Path) -> Finding:
    sample, slot = os.urandom(16 * ALIGNMENT), memoryview(mmap.mmap(-1, 16 * ALIGNMENT))
    with tempfile.NamedTemporaryFile(dir=folder, suffix=PARTIAL) as file:
        file.write(sample)
        file.flush()
        with DirectFile(Path(file.name)) as reader:
            reader.read_into(slot, 0, len(sample))
    if slot != sample:
        remedy = "Do not keep weights on it: check its cable and its file system."
        return Finding("failed", f"{name} gave back other bytes than were written.", remedy)
    if not reader.is_direct:
        detail = f"{name} refuses direct reads, so the system caches every weight a second time."
        return Finding("warning", detail, "Use a local drive with ext4, XFS, APFS or exFAT.")
    return Finding("ok", f"{name} reads directly, at {format_size(speed.measure(folder))}/s.")


def check_drives(settings: Settings, scratch: Path) -> Iterator[Finding]:
    found = StatusReader(settings.home.root).look()  # It also has the daemon's view of each drive.
    for drive in found.drives or []:
        if drive.problem:
            is_readable = drive.state in ("read-only", "full", "draining")
            yield from_sentence("warning" if is_readable else "failed", drive.problem)
        else:
            yield Finding("ok", f"{drive.path} has {format_size(drive.free)} free.")
    for stray in found.strays:
        yield from_sentence("warning", stray.problem)
    for model in (model.holding for model in found.models or []):
        if model.problem:
            remedy = "Mend that, or forget the model with `deltafin remove`."
            yield Finding("warning", f"{model.name}: {model.problem}", remedy)
        else:
            local = f"{model.experts_local:,} of {model.experts_total:,} experts"
            yield Finding("ok", f"{model.name} has {local} here ({model.mode}).")


def check_hub(settings: Settings, scratch: Path) -> Iterator[Finding]:
    try:
        yield _try_hub(settings)
    except StoreError as error:
        yield Finding("failed", from_sentence("failed", str(error)).detail, NETWORK)


def _try_hub(settings: Settings) -> Finding:
    """Asks for a few bytes of the default model, or of Granite if that is a folder."""
    origin = settings.local_origin()
    origin = Origin(ALIASES["granite"]) if origin.is_folder else origin
    hub, revision = open_request(settings, origin).hub, REVISIONS.get(origin.name)
    files = ["model.safetensors", "model.safetensors.index.json"]
    models = Registry(settings.home.models)
    with contextlib.suppress(StoreError):  # The check of the drives reports it.
        if manifest := models.find(origin.name):
            revision, files = manifest.revision, models.catalog(manifest).files[:1]
    started = time.monotonic()
    repo = HubRepo(origin.name, revision or HubRepo(origin.name, "main", hub).commit(), hub)
    # Weights come from another host than small files do, which a firewall may block alone.
    file = next((file for file in files if repo.size(file)), None)
    name = short_name(origin.name)
    if file is None:
        return Finding("failed", f"{hub.endpoint} lacks {name}'s weights.", "Use another endpoint.")
    repo.read(file, (repo.size(file) or 8) - 8, 8)  # Its start would come without Range too.
    took = f"{time.monotonic() - started:.1f} s"
    how = "with a token" if hub.token else "without a token"
    if proxies := [name for name in daemon_environment(settings.home) if name.lower() in PROXIES]:
        how += f", and with {', '.join(sorted(proxies))} set"
    return Finding("ok", f"{hub.endpoint} served a range of {name} in {took}, {how}.")
