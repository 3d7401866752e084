"""What a user is told about a model before it runs."""

import shlex
from typing import TYPE_CHECKING

from deltafin.client.observer import Observer
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.installed.packing_mark import note_told
from deltafin.tiers.names.addresses import is_hosted, split_hosted
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import format_download, format_size

if TYPE_CHECKING:
    from deltafin.client.store.client import StoreClient


def announce_model(store: "StoreClient", observer: Observer) -> None:
    catalog, model, name = store.catalog, store.model, short_name(store.origin.name)
    experts = catalog.of_kind(Kind.EXPERT)
    own = int(store.owned[experts].sum())
    spine = sum(store.sizes[unit] for unit in model.absent_spine)
    later = model.absent_experts * store.catalog.expert_size
    if is_hosted(name):
        address, hosted = split_hosted(name)
        name, where = short_name(hosted), f"read from {address} into this host's cache"
    elif store.origin.is_folder:
        where = "read in place"
    elif spine or later:
        local = 100 * (own - model.absent_experts) // max(1, own)
        now = f"downloading {format_size(spine)} now, " if spine else ""
        where = f"{now}{local}% of its experts local"
    else:
        where = "all local"
    observer.inform(f"Model: {name} ({format_size(catalog.total_bytes)}), {where}.")
    if later:
        observer.inform(
            f"The other experts are downloaded when needed. `deltafin setup {name} --full` "
            f"finishes the install: {format_download(later, model.rate)}."
        )
    # An observer that tells nobody must not use up the one time.
    is_heard = type(observer).inform is not Observer.inform
    if model.packing_gain and store.packs and is_heard and note_told(store.folder):
        observer.inform(
            f"`deltafin setup {shlex.quote(name)} --pack` would make its weights "
            f"{format_size(model.packing_gain)} smaller to read, with no download and "
            "no bit changed."
        )
    for note in model.notes:
        observer.warn(note)
