"""Reads a vision tower from its checkpoint, and through the daemon as a client does."""

import contextlib

from deltafin.client.store.client import StoreClient
from deltafin.client.store.tower import Tower
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.safetensors import read_header
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.names.host_share import WHOLE
from deltafin.tiers.names.origin import Origin
from support.running import Notes
from support.vision import PREFIXES


def published(folder) -> dict:
    """Each tensor's shape and bytes."""
    return {
        each.name: (each.shape, Folder(folder).read(shard.name, each.offset, each.length))
        for shard in folder.glob("*.safetensors")
        for each in read_header(Folder(folder), shard.name, 0)
        if each.name.startswith(PREFIXES)
    }


def tower_shards(folder) -> list:
    return sorted(folder.glob("*.safetensors"))[-2:]


def loaded(tower) -> dict:
    return {tensor.name: (array.shape, array.tobytes()) for tensor, array in tower.tensors()}


@contextlib.contextmanager
def tower_of(model, notes=None, share=WHOLE, **settings):
    notes = notes or Notes()
    store = StoreClient(load_settings(**settings), Origin(str(model)), notes, share)
    with contextlib.closing(store):
        store.reserve(2)
        yield Tower(store, notes)
