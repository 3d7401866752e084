"""Joins a folder that the user already has to its repo, so that it is read in place."""

from pathlib import Path

from msgspec.structs import replace

from deltafin.daemon.jobs import hashes, spot_check
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.convert import convert_legacy
from deltafin.daemon.jobs.spot_check import Foreign
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Done, ForgetImport, Import
from deltafin.daemon.protocol.opening import Open
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import InputError, ModelError, SlotHeld, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.folders.upstream import Inventory, Upstream, times
from deltafin.tiers.installed.default_model import set_default
from deltafin.tiers.installed.install import ImportRecord
from deltafin.tiers.installed.registry import parse_config
from deltafin.tiers.names.origin import REVISIONS, Origin, short_name
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources import imported
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system.hung_calls import HungCallGuard

UPSTREAM_NOTE = (
    "Tokens can differ from upstream Deltafin's, which applies K3's A_log per channel; "
    "here it is per head, as in Moonshot's code."
)


def import_folder(job: JobContext, request: Import) -> Done:
    if request.convert and request.kind != "upstream":
        raise InputError("--convert is for the legacy experts of an upstream Deltafin folder.")
    if Origin(request.open.model).is_folder:
        return _alone(job, request, "no repo is known for it")
    try:
        if request.is_guess:
            _check_config(job, request)
        return _join(job, request)
    except (ModelError, StoreError) as error:
        # A disk that fails says nothing about whose weights these are.
        is_local = isinstance(error, SlotHeld) or isinstance(error.__cause__, OSError)
        if not request.is_guess or is_local:
            raise
        name = short_name(request.open.model)
        why = f"it is not {name}" if isinstance(error, Foreign) else "the hub cannot be asked"
        return _alone(job, request, why)


def _alone(job: JobContext, request: Import, why: str) -> Done:
    try:
        model = job.opener.open(Open(request.path, ""), job.on_header, "look")
    except ModelError as error:
        raise ModelError(
            f"{error} To fetch the rest, name its repo with --model, since {why}."
        ) from error
    if request.asks_first:
        job.ask_first(model)
    job.opener.install(model)
    set_default(job.home, request.path)
    lines = [
        f"{format_size(model.catalog.total_bytes)} are read in place, as a model of their own, "
        f"since {why}. With --model REPO they can be compared with the hub's hashes."
    ]
    return Done(lines, model=request.path)


def _check_config(job: JobContext, request: Import) -> None:
    """Before the headers of a repo are fetched on a mere guess."""
    name = request.open.model
    theirs = HubRepo(name, REVISIONS.get(name, "main"), job.hub).small_file("config.json")
    ours = Folder(Path(request.path)).small_file("config.json")
    if parse_config(theirs or b"{}", name) != parse_config(ours or b"{}", request.path):
        raise Foreign(f"{request.path} has another config.json than {name}.")


def _join(job: JobContext, request: Import) -> Done:
    folder, name = Path(request.path), short_name(request.open.model)
    is_upstream = request.kind == "upstream"
    local = (lambda: Inventory(folder)) if is_upstream else (lambda: Folder(folder))
    model = job.opener.open(request.open, job.on_header, "look", request.revision, local)
    source = model.repo
    assert source
    record, lines = ImportRecord(request.path, request.kind), list[str]()
    # Its path says which weights it holds. Any other folder is believed only after samples.
    is_vouched = request.revision == model.manifest.revision or (is_upstream and name == "kimi-k3")
    differing: list[int] = []
    if is_upstream:
        newest = max(HungCallGuard(str(folder)).each(times(folder)), default=0)
        record = replace(record, newest=newest)
    else:
        shards = spot_check.finished_shards(job, model.catalog, folder, lines)
        record = replace(record, shards=shards)
    try:
        if is_upstream:
            differing = spot_check.differing_units(job, model, source, record)
        elif foreign := spot_check.differing_shards(job, source, record):
            if not is_vouched:
                raise Foreign(f"{folder} is not {name}: {foreign[0]} differs from the hub's.")
            lines += [f"{file} differs from the hub's, and is not used." for file in foreign]
            record = replace(record, shards=tuple(s for s in record.shards if s[0] not in foreign))
    except (Foreign, SlotHeld):
        raise
    except (StoreError, ModelError) as error:
        if not is_vouched:
            raise
        lines.append(f"No samples were compared with the hub: {error}")
    found = imported.ImportedFolder.of(record, model.catalog, source.replicas.checksums)
    if not found.mask().any():
        raise Foreign(" ".join([f"{folder} has no usable weights of {name}.", *lines]))

    if request.asks_first:
        job.ask_first(model)
    job.opener.install(model)
    others = tuple(r for r in source.install.record.imports if r.path != record.path)
    there = {str(each.folder) for each in source.imports if each.mask().any()}
    lines += [f"{r.path} is absent, and is forgotten." for r in others if r.path not in there]
    kept = tuple(r for r in others if r.path in there)
    source.install.change(imports=(*kept, record), compared=())
    source.scan_imports()
    source.doubt_unrecorded()
    set_default(job.home, model.manifest.name)
    if differing:
        replaced = hashes.ShardChecker(job, model, source).refetch(differing, "Downloading")
        lines.append(f"Damage was found, and {hashes.name_units(model.catalog, replaced)} fetched.")
    lines = [_summary(model, source, found), *lines]
    if isinstance(files := found.files, Upstream):
        if request.convert:
            lines += convert_legacy(job, source, folder)
        elif files.legacy:
            lines.append(
                f"{len(files.legacy):,} experts are legacy .npz files, which are slow to read: "
                "--convert replaces them with raw ones."
            )
        lines.append(UPSTREAM_NOTE)
    return Done(lines, model=model.manifest.name)


def _summary(model: OpenModel, source: RepoSource, found: imported.ImportedFolder) -> str:
    catalog, mask = model.catalog, found.mask()
    experts, missing = catalog.of_kind(Kind.EXPERT), int(catalog.sizes @ ~source.local())
    rest = f" The other {format_size(missing)} come with `deltafin setup`, or when needed."
    return (
        f"{format_size(int(catalog.sizes @ mask))} are read in place, with "
        f"{int(mask[experts].sum()):,} of {len(experts):,} experts.{rest if missing else ''} "
        "`deltafin verify` compares them with the hub's hashes, as the daemon does when idle."
    )


def forget_import(job: JobContext, request: ForgetImport) -> Done:
    names = []
    for model in job.opener.installed():
        if source := model.repo:
            records = source.install.record.imports
            if len(kept := tuple(r for r in records if r.path != request.path)) < len(records):
                source.install.change(imports=kept)
                source.scan_imports()
                names.append(short_name(model.manifest.name))
    if names:
        return Done([f"{request.path} is no longer read for {names[0]}, and stays as it is."])
    raise InputError(
        f"{request.path} is not an imported folder: `deltafin verify` names absent ones."
    )
