import pytest

from deltafin.client.control import stop_daemon
from deltafin.tiers.home import Home
from support.draft_models import make_dense


@pytest.fixture(scope="package")
def common_home(tmp_path_factory):
    """One daemon for all the tests that only read folders."""
    home = Home(tmp_path_factory.mktemp("drafts") / "home")
    yield home.root
    stop_daemon(home)


@pytest.fixture(scope="package")
def dense(tmp_path_factory):
    return make_dense(tmp_path_factory.mktemp("dense"))
