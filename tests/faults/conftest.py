"""One world for each test process, and the count of the faults that struck in it."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
from faults.world import World

from support.generic_models import make_published
from support.hub import LocalHub
from support.vision import make_seeing_k3


@pytest.fixture(scope="session")
def world():
    yield from _world()


@pytest.fixture(scope="session")
def seeing_world():
    yield from _world(make_seeing_k3)


@pytest.fixture(scope="session")
def generic_world():
    yield from _world(partial(make_published, name="glm4_moe", num_hidden_layers=2))


def _world(*checkpoint):
    folder = Path(tempfile.mkdtemp(prefix="faults-"))  # Short, for the sockets in it.
    try:
        with LocalHub() as hub, World(folder, hub, *checkpoint).running() as world:
            yield world
    finally:
        shutil.rmtree(folder)
