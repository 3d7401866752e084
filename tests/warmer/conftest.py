"""An installed tiny model, without a daemon."""

import pytest

from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.manifest import VERSION, Manifest
from deltafin.tiers.installed.registry import Registry, describe


@pytest.fixture
def install(home):
    home.prepare()

    def install(folder):
        description = describe(Folder(folder), lambda done, total: None)
        manifest = Manifest(VERSION, str(folder), description.family)
        models = Registry(home.models)
        models.add(manifest, description)
        return description.catalog, models.folder(manifest)

    return install
