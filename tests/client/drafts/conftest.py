import pytest

from support.draft_models import make_dense
from support.homes import shared_home


@pytest.fixture(scope="package")
def common_home(tmp_path_factory):
    """One daemon for all the tests that only read folders."""
    with shared_home(tmp_path_factory) as home:
        yield home.root


@pytest.fixture(scope="package")
def dense(tmp_path_factory):
    return make_dense(tmp_path_factory.mktemp("dense"))
