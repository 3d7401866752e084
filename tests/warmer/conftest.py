"""An installed tiny model, without a daemon."""

import pytest

from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.registry import VERSION, Manifest, Models, describe


@pytest.fixture
def install(home):
    def install(folder):
        description = describe(Folder(folder), lambda done, total: None)
        manifest = Manifest(VERSION, str(folder), description.family)
        models = Models(home.models)
        models.add(manifest, description)
        return description.catalog, models.folder(manifest)

    return install
