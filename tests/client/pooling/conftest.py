"""Pools on loopback."""

import contextlib

import pytest

from support.pools import Hosts


@pytest.fixture
def hosts(home, tmp_path):
    """Makes so many hosts, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(Hosts(tmp_path / f"of{count}", count))
