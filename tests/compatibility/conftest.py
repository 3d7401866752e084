"""The release makes two like homes. It goes on with one, and the checkout takes over the other."""

import fcntl
import json
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from compatibility.released_home import OPENINGS, make_home
from compatibility.usage import USES
from compatibility.user import User
from support.hub import LocalHub
from support.released import CHECKOUT, NoHistoryError, install


@pytest.fixture(scope="session")
def release():
    try:
        return install()
    except NoHistoryError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def runs(release, tiny_granite, tiny_k3, tmp_path_factory):
    """Made by the first of xdist's workers that asks, and read by the others."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compatibility.json"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with ThreadPoolExecutor() as threads:
                started = {
                    name: threads.submit(
                        _run, tmp_path_factory.mktemp(name), release, then, tiny_granite, tiny_k3
                    )
                    for name, then in (("released", release), ("current", CHECKOUT))
                }
            path.write_text(json.dumps({name: run.result() for name, run in started.items()}))
    return json.loads(path.read_text())


@pytest.fixture
def released(runs):
    return runs["released"]


@pytest.fixture
def current(runs):
    return runs["current"]


def _run(folder, first, then, granite, k3) -> dict:
    """A step that fails leaves its traceback, and the others still run."""
    with LocalHub() as hub, closing(User(folder, hub, first)) as user:
        make_home(user, granite, k3)
        user.upgrade(then)
        user.used.clear()
        steps = {}
        for step in (*OPENINGS, *USES):
            user.results, failure = {}, None
            hub.requests.clear()
            try:
                step(user)
            except Exception:
                failure = traceback.format_exc()
            requests = [f"{request.method} {request.path}" for request in hub.requests]
            steps[step.__name__] = {"results": user.results, "failure": failure, "hub": requests}
        return {"steps": steps, "notes": user.notes, "used": user.used}
