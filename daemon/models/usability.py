"""Whether an installed model may run, and what its user must know if it does."""

from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.host_share import WHOLE
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import format_size

LARGEST_UNASKED_DOWNLOAD = 10_000_000_000


def differs_from_hub(shard: str, name: str) -> str:
    return (
        f"{shard} of {name} differs from the hub's, and could change tokens: "
        f"run `deltafin verify {name} --repair`."
    )


def check_usable(model: OpenModel) -> None:
    source, name = model.repo, short_name(model.manifest.name)
    if not source:
        return
    if wrong := source.install.record.wrong:
        raise StoreError(differs_from_hub(wrong[0], name))
    installed, asked = source.install.record.host_share, model.host_share
    if installed not in (WHOLE, asked) and (model.owned & ~source.local()).any():
        use = "all of it" if asked.is_whole else f"share {asked}"
        raise ModelError(
            f"Share {installed} of {name} is installed here, and this run needs {use}: make this "
            f"host number {installed.host} of {installed.hosts} in `mlx.launch`, or run "
            f"`deltafin setup {name} --share {asked}`."
        )
    spine = int(model.catalog.sizes[model.opened().absent_spine].sum())
    if spine > LARGEST_UNASKED_DOWNLOAD and source.problems:
        raise StoreError(
            f"{source.problems[0]} Without it, {format_size(spine)} of the spine would have to be "
            "fetched again."
        )


def unverified(model: OpenModel) -> str | None:
    """What of it has not been compared with the hub, for its user."""
    repo, manifest = (model.original or model).repo, model.manifest
    if not repo or manifest.tower_of:  # The job that fetches a tower says so.
        return None
    # Not the open model's manifest, which does not follow a verification.
    stored = (each for each in Registry(model.folder.parent).manifests() if each.id == manifest.id)
    parts = ["config and tokenizer"] * any(not each.is_verified for each in stored)
    units = repo.unverified()
    if size := int(repo.catalog.sizes @ units):
        parts.append(f"{format_size(size)} of imported weights")
    if not parts:
        return None
    name, catalog = short_name(manifest.name), repo.catalog
    how = f"`deltafin verify {name}` compares them with the hub, as the daemon does when idle"
    if (units & catalog.in_files(catalog.files_of(~repo.local()))).any():
        how = f"a hash needs a whole shard, so `deltafin verify {name} --refetch` compares them"
    return f"The {', and '.join(parts)} of {name} are unverified: {how}."
