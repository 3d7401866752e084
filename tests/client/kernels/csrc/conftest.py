"""Fixtures for the native kernels: each variant of this CPU, on three threads."""

import os

import numpy as np
import pytest

from deltafin.client.kernels import _native as native


@pytest.fixture(autouse=True)
def _three_threads():
    native.set_threads(3)
    yield
    native.set_threads(os.cpu_count())


@pytest.fixture(params=native.variants())
def variant(request):
    before = native.selected()
    native.select(request.param)
    yield request.param
    native.select(before)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
