"""A client gets the vision tower from a real daemon, wherever the model lies."""

import contextlib
import json

import pytest

from deltafin.client.store.client import StoreClient
from deltafin.client.store.tower import Tower
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.safetensors import read_header
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.names.origin import Origin
from support.running import Notes
from support.vision import PREFIXES, make_seeing_k3

REPO = "test/k3"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return make_seeing_k3(tmp_path_factory.mktemp("seeing") / "k3")


@pytest.fixture
def tower_of(home):
    """Opens a model as a client does."""
    with contextlib.ExitStack() as stack:

        def opened(name, notes=None, **settings):
            notes = notes or Notes()
            store = StoreClient(load_settings(**settings), Origin(str(name)), notes)
            return Tower(stack.enter_context(contextlib.closing(store)), notes)

        yield opened


def published(folder):
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        for each in read_header(Folder(folder), shard.name, 0):
            if each.name.startswith(PREFIXES):
                data = Folder(folder).read(shard.name, each.offset, each.length)
                tensors[each.name] = each.shape, data
    return tensors


def loaded(tower):
    return {tensor.name: (array.shape, array.tobytes()) for tensor, array in tower.tensors()}


def test_a_folder_and_a_repo_give_the_published_tensors(hub, seeing, tower_of):
    hub.publish(REPO, seeing)
    config = json.loads((seeing / "preprocessor_config.json").read_text())
    for name in (seeing, REPO):
        tower = tower_of(name)
        assert tower.preprocessor_config() == config
        assert loaded(tower) == published(seeing)
