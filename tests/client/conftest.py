"""Models that are loaded once for all these tests, with drafts and saved state off."""

import pytest

from deltafin.client import Model, load
from support.homes import shared_home
from support.internals import engine_of, scheduler_of
from support.running import Notes
from support.vision import make_seeing_k3


@pytest.fixture(scope="package")
def common_home(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        yield home


@pytest.fixture(scope="package")
def seeing(tmp_path_factory):
    """A tiny K3 with a vision tower."""
    return make_seeing_k3(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="package")
def _loaded(common_home):
    models = {}
    yield models
    for model in models.values():
        model.close()


@pytest.fixture
def plain(request, common_home, _loaded):
    """Call it with a checkpoint's fixture for a model whose scheduler and notes are new."""

    def get(fixture="tiny_k3", backend="native"):
        if (fixture, backend) not in _loaded:
            folder, off = request.getfixturevalue(fixture), {"draft": "off", "saved_state": "off"}
            _loaded[fixture, backend] = load(folder, backend=backend, home=common_home.root, **off)
        last = _loaded[fixture, backend]
        scheduler_of(last).close()
        engine_of(last).observer = Notes()
        model = _loaded[fixture, backend] = Model(engine_of(last))
        return model

    return get
