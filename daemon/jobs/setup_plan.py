"""Works out what a setup fetches, and where it goes."""

from dataclasses import dataclass

import numpy as np

from deltafin.daemon.jobs import surplus
from deltafin.daemon.jobs.balance import Placement, in_experts, spare_experts
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.surplus import SpareRoom
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Setup, SetupPlan
from deltafin.tiers.catalog.owners import installed_for
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Indices, Kind
from deltafin.tiers.drives import volumes
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.errors import InputError
from deltafin.tiers.installed.manifest import MANIFEST
from deltafin.tiers.sizes import format_need
from deltafin.tiers.sources.forms import begun_forms, form_named
from deltafin.tiers.sources.repo import RepoSource

CAP_SHARE = 0.75
"""Of the room for experts, by default: a cache must not quietly fill a disk."""


@dataclass(frozen=True)
class SetupWork:
    plan: SetupPlan
    units: Mask
    """To be fetched."""
    placement: Placement
    wanted: Mask
    """All of the host's share."""


def wanted_layers(model: OpenModel, request: Setup) -> tuple[int, int]:
    layers = list(model.catalog.expert_ranges)
    first, last = request.layers or (layers[0], layers[-1])
    if not 0 <= first <= last <= layers[-1] or last < layers[0]:
        raise InputError(f"--layers: this model's experts are in {layers[0]}-{layers[-1]}.")
    return first, last


def plan_setup(
    job: JobContext,
    model: OpenModel,
    source: RepoSource,
    drives: list[Drive],
    request: Setup,
    to_build: Indices,
) -> SetupWork:
    """`to_build` has the sizes of the converted units that need room too."""
    catalog, replicas = model.catalog, source.replicas
    host_share = request.host_share or source.install.record.host_share
    has_form = bool(form_named(request.spine) if request.spine else begun_forms(model.folder))
    wanted = installed_for(host_share, catalog, has_form)
    sizes, absent = replicas.sizes, wanted & ~source.local()
    outside = replicas.mask() & ~wanted
    pruned = int(sizes @ outside) * request.prune
    layers, is_spine = catalog.units["layer"][:-1], ~catalog.is_of(Kind.EXPERT)
    first, last = wanted_layers(model, request)
    units = absent & (is_spine | ((first <= layers) & (layers <= last)))

    others = SpareRoom(job.opener, job.check, sparing=model)

    def place(cap: int | None) -> Placement:
        spare = spare_experts(source, cap, units, wanted) + in_experts(
            replicas, int(to_build.sum())
        )
        return Placement(model, replicas, drives, others, units, spare)

    def lacking() -> int:
        both = surplus.lacking(drives, np.append(sizes[units], to_build)) if len(to_build) else 0
        both = SpareRoom(job.opener, job.check).left_of(both)
        return max(0, max(both, placement.lacking if units.any() else 0) - pruned)

    placement = place(None)
    to_free = lacking()
    # To change the spine of a streaming install, or to prune it, is not to ask for all experts.
    is_streaming = (model.folder / MANIFEST).exists() and source.install.record.mode == "stream"
    stays = (request.spine or request.prune) and is_streaming
    mode = request.mode or ("stream" if to_free or request.cap or stays else "full")
    cap = None
    if mode == "stream":
        units = absent & is_spine
        least = int(sizes @ (is_spine & (units | replicas.mask())))
        if request.cap is not None and request.cap < least:
            raise InputError(f"--cap: the spine alone takes {format_need(least)}.")
        share = least + int(max(0, placement.room - least) * CAP_SHARE)
        cap = request.cap or source.install.record.cap or min(catalog.total_bytes, share)
        placement = place(cap)
    placed = {
        drive.name: (int(sizes @ (mask & is_spine)), int(sizes @ (mask & ~is_spine)))
        for drive, mask in placement.targets.items()
        if mask.any() and len(drives) > 1
    }
    devices = {drive.space.device: drive.space.free for drive in drives if drive.takes(0, True)}
    roomy = volumes.with_room(to_free, set(devices)) if to_free else []
    plan = SetupPlan(
        mode,
        bytes_to_fetch=int(catalog.sizes @ units),
        bytes_to_free=to_free,
        bytes_left_remote=int(catalog.sizes @ (absent & ~units)),
        lacking=lacking(),
        free=sum(devices.values()),
        cap=cap,
        placed=placed,
        volumes={str(volume): room for volume, room in roomy},
        rate=request.rate_limit or source.install.record.rate,
        bytes_to_build=int(to_build.sum()),
        host_share=host_share,
        bytes_outside_share=int(catalog.sizes @ outside),
        bytes_to_store=int(sizes @ units),
        bytes_to_copy=placement.to_copy,
        bytes_displaced=placement.displaced,
    )
    return SetupWork(plan, units, placement, wanted)
