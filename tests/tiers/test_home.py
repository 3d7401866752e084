import os

import numpy as np
import pytest

from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system import mounts
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.traces.writer import TraceWriter


@pytest.fixture
def point(tmp_path, monkeypatch):
    """Where a drive would be mounted."""
    folder = tmp_path.resolve() / "Volumes"
    folder.mkdir()
    monkeypatch.setattr(mounts, "mount_folders", lambda: [folder])
    return folder / "T7"


@pytest.mark.parametrize("is_left_behind", [True, False])
def test_no_home_is_made_where_a_drive_is_not_mounted(point, tmp_path, is_left_behind):
    if is_left_behind:
        point.mkdir()
    (tmp_path / "link").symlink_to(point)
    for root in (point / "deltafin", point / "deep" / "deltafin", tmp_path / "link" / "deltafin"):
        with pytest.raises(StoreError, match=f"Nothing is mounted on {point}: plug"):
            Home(root).prepare()
    assert list(point.parent.rglob("*")) == [point] * is_left_behind


def test_no_trace_is_written_where_a_drive_is_not_mounted(point):
    writer, routing = TraceWriter(point / "traces" / "a.jsonl"), RouterShape("a/b", "", (0,), 2, 1)
    writer.write(routing, "", request="", step=0, layer=0, position=0, ids=np.zeros((1, 1), int))
    writer.close()
    assert "nothing is mounted" in writer.failure
    assert not point.exists()


@pytest.mark.parametrize("sign", ["a mount", "a mount above", "other files", "its folder"])
def test_a_home_is_made_on_a_new_drive_and_in_a_folder_that_is_in_use(point, monkeypatch, sign):
    home = Home(point / "deltafin")
    point.mkdir()
    if sign == "other files":
        (point / "photos").mkdir()
    elif sign == "its folder":
        home.root.mkdir()
    else:
        mounted = point if sign == "a mount" else point.parent
        monkeypatch.setattr(os.path, "ismount", lambda path: path == mounted)
    home.prepare()
    assert home.run.is_dir()


def test_a_home_may_lie_beside_the_mount_points(point):
    Home(point).prepare()
    assert Home(point).clients.is_dir()
