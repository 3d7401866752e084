"""Joins a folder that the user already has to its repo, so that it is read in place."""

import re
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.jobs import hashes
from deltafin.daemon.jobs.convert import convert_legacy
from deltafin.daemon.jobs.job import Job
from deltafin.daemon.opening import Model
from deltafin.daemon.protocol.jobs import Done, Import
from deltafin.daemon.protocol.opening import Open
from deltafin.tiers import imports
from deltafin.tiers.catalog import Kind
from deltafin.tiers.default import set_default
from deltafin.tiers.errors import InputError, ModelError, StoreError
from deltafin.tiers.folder import Folder
from deltafin.tiers.headers import read_header
from deltafin.tiers.install import Imported
from deltafin.tiers.models import parse_config
from deltafin.tiers.names import REVISIONS, Origin, short_name
from deltafin.tiers.remote import Repo
from deltafin.tiers.sizes import KIB, format_size
from deltafin.tiers.sources import RepoSource
from deltafin.tiers.upstream import Inventory, Upstream

SAMPLES = 4
SAMPLE = KIB
UPSTREAM_NOTE = (
    "Tokens can differ from upstream Deltafin's, which applies K3's A_log per channel; "
    "here it is per head, as in Moonshot's code."
)


class _Foreign(ModelError):
    """The folder holds other weights than the repo."""


def import_folder(job: Job, request: Import) -> Done:
    if request.convert and request.kind != "upstream":
        raise InputError("--convert is for the legacy experts of an upstream Deltafin folder.")
    if Origin(request.open.model).is_folder:
        return _alone(job, request, "no repo is known for it")
    try:
        if request.is_guess:
            _check_config(job, request)
        return _join(job, request)
    except (ModelError, StoreError) as error:
        if not request.is_guess:
            raise
        name = short_name(request.open.model)
        why = f"it is not {name}" if isinstance(error, _Foreign) else "the hub cannot be asked"
        return _alone(job, request, why)


def _alone(job: Job, request: Import, why: str) -> Done:
    try:
        model = job.opener.open(Open(request.path, ""), job.on_header, "use")
    except ModelError as error:
        raise ModelError(
            f"{error} To fetch the rest, name its repo with --model, since {why}."
        ) from error
    set_default(job.home.models, request.path)
    lines = [
        f"{format_size(model.catalog.total_bytes)} are read in place, as a model of their own, "
        f"since {why}. With --model REPO they can be compared with the hub's hashes."
    ]
    return Done(lines, model=request.path)


def _check_config(job: Job, request: Import) -> None:
    """Before the headers of a repo are fetched on a mere guess."""
    name = request.open.model
    theirs = Repo(name, REVISIONS.get(name, "main"), job.hub).small_file("config.json")
    ours = Folder(Path(request.path)).small_file("config.json")
    if parse_config(theirs or b"{}", name) != parse_config(ours or b"{}", request.path):
        raise _Foreign(f"{request.path} has another config.json than {name}.")


def _join(job: Job, request: Import) -> Done:
    folder, name = Path(request.path), short_name(request.open.model)
    is_upstream = request.kind == "upstream"
    local = (lambda: Inventory(folder)) if is_upstream else (lambda: Folder(folder))
    model = job.opener.open(request.open, job.on_header, "look", request.revision, local)
    source = model.source
    assert isinstance(source, RepoSource)
    record, lines = Imported(request.path, request.kind), list[str]()
    # Its path says which weights it holds. Any other folder is believed only after samples.
    is_vouched = request.revision == model.manifest.revision or (is_upstream and name == "kimi-k3")
    differing: list[int] = []
    try:
        if is_upstream:
            differing = _sample_units(job, model, source, record)
        else:
            record = replace(record, sizes=_accept_shards(job, model, source, folder, lines))
    except _Foreign:
        raise
    except (StoreError, ModelError) as error:
        job.check()
        if not is_vouched:
            raise
        lines.append(f"No samples were compared with the hub: {error}")
        if not is_upstream:
            record = replace(record, sizes=_accept_shards(job, model, None, folder, lines))
    found = imports.Import.of(record, model.catalog, source.copies.ledger)
    if not found.mask().any():
        raise _Foreign(" ".join([f"{folder} has no usable weights of {name}.", *lines]))

    job.opener.install(model)
    others = tuple(r for r in source.install.terms.imports if r.path != record.path)
    there = {str(each.folder) for each in source.imports if not each.problem}
    lines += [f"{r.path} is absent, and is forgotten." for r in others if r.path not in there]
    kept = tuple(r for r in others if r.path in there)
    source.install.change(imports=(*kept, record), checked=())
    source.scan_imports()
    set_default(job.home.models, model.manifest.name)
    if differing:
        replaced = hashes.replace_differing(job, model, source, differing, "Downloading")
        lines.append(f"Damage was found, and {hashes.name_units(model.catalog, replaced)} fetched.")
    lines = [_summary(model, source, found), *lines]
    if isinstance(files := found.files, Upstream):
        if request.convert:
            lines += convert_legacy(job, source)
        elif files.legacy:
            lines.append(
                f"{len(files.legacy):,} experts are legacy .npz files, which are slow to read: "
                "--convert replaces them with raw ones."
            )
        lines.append(UPSTREAM_NOTE)
    return Done(lines, model=model.manifest.name)


def _summary(model: Model, source: RepoSource, found: imports.Import) -> str:
    catalog, mask = model.catalog, found.mask()
    experts, missing = catalog.of_kind(Kind.EXPERT), int(catalog.sizes @ ~source.local())
    rest = f" The other {format_size(missing)} come with `deltafin setup`, or when needed."
    return (
        f"{format_size(int(catalog.sizes @ mask))} are read in place, with "
        f"{int(mask[experts].sum()):,} of {len(experts):,} experts.{rest if missing else ''} "
        "`deltafin verify` compares them with the hub's hashes."
    )


def _accept_shards(
    job: Job, model: Model, source: RepoSource | None, path: Path, lines: list[str]
) -> dict[str, int]:
    """The sizes of those that are whole, and with `source` agree with samples from the hub."""
    catalog, sizes = model.catalog, {}

    def look(number: int) -> None:
        file, folder = catalog.files[number], Folder(path)
        if (size := folder.size(file)) is None:
            return
        try:
            tensors = read_header(folder, file, number)
        except ModelError as error:
            lines.append(f"{error} It is not used.")
            return
        ours = catalog.extents[catalog.extents["file"] == number]
        end = max((tensor.offset + tensor.length for tensor in tensors), default=0)
        if (
            folder.size(f"{file}.aria2") is not None
            or (ours["offset"] + ours["length"] > end).any()
        ):
            lines.append(f"{file} is unfinished, and is not used.")
        elif source and not _agrees(folder, source.repo(job.hub), file, size, tensors[0].offset):
            lines.append(f"{file} differs from the hub's, and is not used.")
        else:
            sizes[file] = size

    job.each(range(len(catalog.files)), look, workers=8)
    return dict(sorted(sizes.items()))


def _agrees(folder: Folder, repo: Repo, file: str, size: int, data: int) -> bool:
    """A fine-tune has the same header, so the weights are sampled too."""
    blob = (folder.path / file).resolve().name  # The hub's cache names a file by its hash.
    if re.fullmatch("[0-9a-f]{64}", blob) and repo.sha256(file) not in (None, blob):
        return False
    length = min(SAMPLE, size - data)
    samples = [(int(at), length) for at in np.linspace(data, size - length, SAMPLES)]
    return repo.size(file) == size and all(
        folder.read(file, *place) == repo.read(file, *place) for place in [(0, data), *samples]
    )


def _sample_units(job: Job, model: Model, source: RepoSource, record: Imported) -> list[int]:
    """Those of a few that differ from the hub's."""
    catalog, repo = model.catalog, source.repo(job.hub)
    found = imports.Import.of(record, catalog, source.copies.ledger)
    held, slot = np.flatnonzero(found.mask()), job.buffer(model.slot_size)
    units = [int(part[0]) for part in np.array_split(held, 2 * SAMPLES) if len(part)]
    differing = []
    for unit in units:
        file, offset, length = catalog.extents_of(unit)[0]
        theirs = repo.read(catalog.files[file], offset, min(length, SAMPLE))
        try:
            start = found.guard.call(lambda unit=unit: found.files.read(unit, slot))[0]  # type: ignore[misc]
        except OSError:
            start = None
        if start is None or slot[start : start + len(theirs)] != theirs:
            differing.append(unit)
    if len(differing) > len(units) // 2:
        raise _Foreign(f"{record.path} holds other weights than {model.manifest.name}.")
    return differing
