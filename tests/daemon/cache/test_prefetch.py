"""Guesses, refills and traces between a real daemon and its clients."""

import json
import signal
import time

import numpy as np
import psutil
import pytest

from deltafin.client import ExpertStore, load
from deltafin.client.blocks import routers
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.client.store import connection
from deltafin.client.store.routes import Routes
from support.internals import engine_of
from support.running import Notes, flip_bit, slots, wait_until
from support.store import unit_files
from support.tensors import as_bytes, k3_expert, raw_tensors

PLAIN = {"draft": "off", "saved_state": "off"}
PROMPT = list(b"The drive")


def _model(home):
    (model,) = ask_daemon(home).models
    return model


def test_lookahead_is_measured_changes_no_token_and_can_be_turned_off(home, tiny_granite):
    ids = {}
    for prefetch in (False, True):
        with load(tiny_granite, memory="768KiB", prefetch=prefetch, **PLAIN) as model:
            reply = model.complete(PROMPT, max_new=40, routes=True).finish()
        ids[prefetch], report = reply.output_ids, _model(home)
        if not prefetch:
            assert (report.guesses_read, report.refilled) == (0, 0)
            assert report.precision == {"lookahead": [], "traces": []}
            passes = [reply.routes[: len(PROMPT)].ids, *reply.routes[len(PROMPT) :].ids[:, None]]
            uses = sum(len(np.unique(layer)) for ids in passes for layer in ids.swapaxes(0, 1))
            assert sum(report.expert_uses.values()) == uses
    assert ids[True] == ids[False]
    best, *_ = ranks = report.precision["lookahead"]
    assert len(ranks) == reply.routes.ids.shape[-1]
    assert 0 < best.right <= best.judged


def test_nothing_is_looked_ahead_to_once_all_is_in_memory(home, tiny_granite, monkeypatch):
    with load(tiny_granite, **PLAIN) as model:
        model.complete(PROMPT, max_new=8).finish()
        model.complete(PROMPT, max_new=8).finish()
        monkeypatch.setattr(routers.Lookahead, "due", None)
        monkeypatch.setattr(engine_of(model).store, "step", None)
        assert len(model.complete(PROMPT, max_new=8).finish().output_ids) == 8


def _teach(store, walks):
    ids = np.array(walks, np.uint16).repeat(50, axis=0)[..., None]
    store._store.report(Routes(store.layers, ids, np.ones(ids.shape)))


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["drive", "remote"])
def test_what_followed_before_is_read_before_it_is_asked_for(home, hub, tiny_k3, tier):
    hub.publish("test/k3", tiny_k3)
    name, tensors = "test/k3" if tier == "remote" else tiny_k3, raw_tensors(tiny_k3)
    with ExpertStore.connect(name) as store:
        walks = [[(first + n) % 8 for n in range(len(store.layers))] for first in range(8)]
        with ExpertStore.connect(name) as teacher:
            _teach(teacher, walks)
        for walk in walks:
            for layer, number in zip(store.layers, walk, strict=True):
                with store.experts(layer, [number]) as experts:
                    assert as_bytes(experts[number]) == k3_expert(tensors, layer, number)
                wait_until(lambda: not ask_daemon(home).reads)
                time.sleep(0.03)  # As a computation would leave the drive idle.
    report = _model(home)
    assert report.guesses_used >= 3
    assert report.expert_uses == {tier: 8 * len(store.layers)}
    assert ask_daemon(home).units_read == report.expert_uses


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", ["on", "off"])
def test_memory_refills_from_heat_after_a_restart(home, tiny_k3, monkeypatch, prefetch):
    with ExpertStore.connect(tiny_k3) as store:
        _teach(store, [[n] * len(store.layers) for n in (5, 5, *range(8))])
    stop_daemon(home)
    monkeypatch.setenv("DELTAFIN_PREFETCH", prefetch)
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 110)) as store:
        hottest = {8 * n + 5 for n in range(len(store.layers))} if prefetch == "on" else set()
        wait_until(lambda: hottest <= set(_model(home).experts_in_memory))
        list(store.stream(store.layers[0], [5]))
        assert _model(home).expert_uses == {"memory" if prefetch == "on" else "drive": 1}


@pytest.mark.slow
def test_a_refill_leaves_the_spine_its_room(home, tiny_k3):
    with ExpertStore.connect(tiny_k3) as store:
        _teach(store, [[n] * len(store.layers) for n in range(8)])
    stop_daemon(home)
    with load(tiny_k3, memory="2240KiB", observer=(notes := Notes())):
        wait_until(lambda: _model(home).refilled and not ask_daemon(home).reads)
        assert "all of the spine" in notes.said("Memory")
        assert _model(home).refilled < 8 * len(store.layers)


@pytest.mark.slow
def test_a_refill_from_a_failing_drive_does_not_turn_into_a_download(home, hub, tiny_k3):
    hub.publish("test/k3", tiny_k3)
    with ExpertStore.connect("test/k3") as store:
        for layer in store.layers:
            list(store.stream(layer, range(8)))
    stop_daemon(home)
    for path in (files := unit_files(home.root)).values():
        flip_bit(path, 0)
    with ExpertStore.connect("test/k3"):
        wait_until(lambda: _model(home).refilled and not ask_daemon(home).reads)
        assert 0 < ask_daemon(home).units_read["remote"] <= 8 < len(files)


def test_a_trace_that_the_daemon_does_not_confirm_is_warned_of(home, tiny_k3, monkeypatch):
    monkeypatch.setattr(connection, "FLUSH_S", 0.1)
    notes = Notes()
    with load(tiny_k3, trace="buffered", observer=notes, **PLAIN) as model:
        model.complete(PROMPT, max_new=2).finish()
        (daemon := psutil.Process(ask_daemon(home).pid)).send_signal(signal.SIGSTOP)
    daemon.resume()
    assert any("has not confirmed the trace" in warning for warning in notes.warned)


@pytest.mark.slow
def test_a_trace_is_written_only_when_asked_for_and_has_every_route(home, tiny_k3, tmp_path):
    with load(tiny_k3, **PLAIN) as model:
        model.complete(PROMPT, max_new=2).finish()
    assert not list(home.traces.glob("*"))
    with load(tiny_k3, trace="buffered", **PLAIN) as model:
        replies = [model.complete(PROMPT[:n], max_new=4, routes=True) for n in (9, 4)]
        routes = [reply.finish().routes for reply in replies]
    records = map(json.loads, (home.traces / "router_trace.jsonl").read_text().splitlines())
    found, top_k = {}, routes[0].ids.shape[-1]
    for record in records:
        for row, ids in enumerate(np.reshape(record["ids"], (-1, top_k)).tolist()):
            places = found.setdefault(record["request"], {})
            places[record["position"] + row, record["layer"]] = ids
    expected = [
        {(n, layer): row.tolist() for n in range(len(r)) for layer, row in zip(r.layers, r.ids[n])}  # noqa: B905
        for r in routes
    ]
    assert sorted(found.values(), key=len) == sorted(expected, key=len)

    path = tmp_path / "interrupted.jsonl"
    with load(tiny_k3, trace="buffered", trace_path=path, **PLAIN) as model:
        model.complete(PROMPT, max_new=4).finish()
        engine_of(model).weights.abandon()  # As Ctrl-C in the next pass would.
    assert len(path.read_text().splitlines()) == 4 * len(routes[0].layers)

    notes = Notes()
    with load(tiny_k3, trace="sync", trace_path=tmp_path, observer=notes, **PLAIN) as model:
        assert len(model.complete(PROMPT, max_new=2).finish().output_ids) == 2
    assert any(f"{tmp_path} lacks some records" in warning for warning in notes.warned)
