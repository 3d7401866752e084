"""One world for each test process, and the count of the faults that struck in it."""

import shutil
import tempfile
from pathlib import Path

import pytest
from faults.world import World

from support.hub import LocalHub


@pytest.fixture(scope="session")
def world():
    folder = Path(tempfile.mkdtemp(prefix="faults-"))  # Short, for the sockets in it.
    try:
        with LocalHub() as hub, World(folder, hub).running() as world:
            yield world
    finally:
        shutil.rmtree(folder)
