"""Each line of the traces in a home is counted once."""

import gzip
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.warmer import heat, trace_watcher
from deltafin.warmer.heat import Heat
from deltafin.warmer.trace_watcher import TraceWatcher
from deltafin.warmer.traces import bookmarks
from deltafin.warmer.traces.bookmarks import Bookmarks, extended
from deltafin.warmer.traces.lines import blocks, open_trace
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.traces.writer import TraceWriter
from support.running import wait_until
from support.traces import draw_routes, lines_of, uses_of


@pytest.fixture
def place(home, install, tiny_granite, tiny_k3, monkeypatch):
    """A home with two models, whose heat never fades and is saved at every look."""
    monkeypatch.setattr(heat, "HALF_LIFE", math.inf)
    monkeypatch.setattr(trace_watcher, "PAUSE_S", 0.01)
    home.traces.mkdir(parents=True)
    installed = {str(folder): install(folder) for folder in (tiny_granite, tiny_k3)}

    def start():
        return TraceWatcher(home, lambda name: SimpleNamespace(heat=Heat(*installed[name])))

    def counts(folder=tiny_granite):
        start().sweep()
        return Heat(*installed[str(folder)]).values

    routing = RouterShape.of(str(tiny_granite), tiny_granite)
    routes = draw_routes(routing, 400)
    return SimpleNamespace(
        start=start,
        counts=counts,
        heat=lambda: Heat(*installed[str(tiny_granite)]),
        routing=routing,
        routes=routes,
        text=lambda a, b: b"".join(lines_of(routing, routes)[3 * a : 3 * b]),
        uses=lambda b: uses_of(routing, routes[:b]),
        file=home.traces / "router_trace.jsonl",
    )


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_a_file_is_counted_once_through_growth_renames_copies_and_compression(place):
    text, file = place.text(0, 300), place.file
    for piece in text[:5], text[5:9001], b"", text[9001:-1]:
        append(file, piece)
        place.counts()
    assert (place.counts() == place.uses(300)).all()
    append(file, b"\n" + place.text(300, 350))
    rotated = file.rename(file.with_name("router_trace.jsonl.1"))
    file.write_bytes(place.text(350, 400))
    assert (place.counts() == place.uses(400)).all()
    file.with_name("old.jsonl.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    file.with_name("half a copy.jsonl").write_bytes(text[:20_000])
    rotated.unlink()
    assert (place.counts() == place.uses(400)).all()


@pytest.mark.parametrize(("length", "kept"), [(300, 0), (300, 101), (10, 4)])
def test_a_file_that_is_cut_and_grows_again_adds_only_its_new_lines(place, length, kept):
    place.file.write_bytes(place.text(0, length))
    place.counts()
    place.file.write_bytes(place.text(0, kept))
    assert (place.counts() == place.uses(length)).all()
    append(place.file, place.text(length, length + 1))
    assert (place.counts() == place.uses(length + 1)).all()


def test_each_model_takes_its_own_traces_and_a_strangers_is_refused(place, tiny_k3, caplog):
    k3 = RouterShape.of(str(tiny_k3), tiny_k3)
    routes = draw_routes(k3, 20)
    place.file.write_bytes(place.text(0, 20))
    place.file.with_name("k3.jsonl").write_bytes(b"".join(lines_of(k3, routes)))
    place.file.with_name("._k3.jsonl").write_bytes(b"Finder's\n")
    assert (place.counts() == place.uses(20)).all()
    assert (place.counts(tiny_k3) == uses_of(k3, routes)).all()
    assert not caplog.messages
    place.file.write_bytes(b"".join(lines_of(place.routing, place.routes, model="some/other")))
    assert (place.counts() == place.uses(20)).all()
    assert "recorded from some/other" in caplog.text


@pytest.mark.parametrize("is_saved", [True, False])
def test_what_was_counted_live_is_counted_again_only_if_that_heat_was_lost(place, is_saved):
    live, writer = place.heat(), TraceWriter(place.file)
    for layer in place.routing.layers:
        ids = place.routes[:9, layer]
        live.add(layer, ids)
        fields = {"request": "r", "step": 0, "layer": layer, "position": 0, "ids": ids}
        writer.write(place.routing, live.origin, **fields)
    writer.close()
    if is_saved:
        live.save()
    assert (place.counts() == place.uses(9)).all()


def test_a_deleted_folder_is_not_made_anew_and_is_watched_once_it_is_back(place, home, monkeypatch):
    monkeypatch.setattr(trace_watcher, "SWEEP_S", 3600)
    shared = SimpleNamespace(heat=place.heat())
    name, fresh = place.routing.name, place.start()._open_model
    running = TraceWatcher(home, lambda asked: shared if asked == name else fresh(asked))
    running.start()
    try:
        for count in 1, 2, 3:
            if count == 3:
                shutil.rmtree(home.traces)
                wait_until(lambda: not running._watched)
                home.traces.mkdir()
            append(place.file, place.text(count - 1, count))
            wait_until(lambda count=count: (shared.heat.values == place.uses(count)).all())
    finally:
        running.stop()
    assert (place.heat().values == place.uses(3)).all()


STEPS = st.tuples(st.sampled_from(["grow", "cut", "copy"]), st.integers(0, 2), st.integers(0, 300))


@settings(max_examples=40)
@given(st.lists(STEPS, max_size=12))
def test_bookmarks_give_each_new_line_once(tmp_path_factory, steps):
    path, marks = tmp_path_factory.getbasetemp() / "marked", Bookmarks([])
    files, written, taken = [[], [], []], [], []
    for step, number, count in steps:
        if step == "grow":
            new = [b"%d%s\n" % (n, b" " * (n % 7)) for n in np.arange(count) + len(written)]
            files[number] = files[number] + new
            written += new
        else:
            files[number] = files[number][:count] if step == "cut" else files[count % 3]
        path.write_bytes(b"".join(files[number]))
        with open_trace(path) as stream:
            trail = marks.find(stream)
            for block in blocks(stream, trail[-1].end if trail else 0):
                taken += block.data.splitlines(keepends=True)
                marks.replace(trail, trail := extended(trail, block))
    assert taken == written
    assert all(len(trail) <= bookmarks.MOST_MARKS for trail in marks.trails)
