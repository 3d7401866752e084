"""One listening daemon with the tiny K3, for the tests that leave it as they found it."""

import pytest

from support.hosts import Host


@pytest.fixture(scope="session")
def host(tmp_path_factory, tiny_k3):
    with Host(tmp_path_factory.mktemp("host")) as host:
        host.model = host.install(tiny_k3)
        yield host
        assert "Traceback" not in host.home.log.read_text()
