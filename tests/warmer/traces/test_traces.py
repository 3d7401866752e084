"""Reading and writing router traces."""

import codecs
import dataclasses
import gzip
import json
import tracemalloc

import numpy as np
import pytest

from deltafin.tiers.errors import InputError
from deltafin.tiers.system.files import NewerFormatError
from deltafin.warmer.heat import count_uses
from deltafin.warmer.traces import lines
from deltafin.warmer.traces.records import ModelTrace
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.traces.writer import TraceWriter
from support.running import wait_until
from support.traces import draw_routes, lines_of, uses_of

GRANITE = RouterShape("ibm-granite/granite-3.1-1b-a400m-instruct", "g", tuple(range(24)), 32, 8)
K3 = RouterShape("moonshotai/Kimi-K3", "k", tuple(range(1, 93)), 896, 16)
ROUTES = draw_routes(GRANITE, 12)
LINES = lines_of(GRANITE, ROUTES, rows=3)
PLAIN = b"".join(LINES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "router_trace.jsonl"


def uses_in(path, routing=GRANITE, **options):
    shape = len(routing.layers), routing.experts
    return sum(count_uses(rows, shape) for rows in ModelTrace(path, routing, **options))


VARIANTS = {
    "plain": PLAIN,
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "bom": codecs.BOM_UTF8 + PLAIN,
    "joined": b"".join(codecs.BOM_UTF8 + line for line in LINES),
    "blank": b"\n \t\n" + PLAIN.replace(b"\n", b"\n\r\n"),
    "unended": PLAIN[:-1],
    "torn": PLAIN + LINES[0][:40],
    "torn inside": b"".join([*LINES[:9], LINES[9][:40], b"\n", *LINES[9:]]),
    "zeros": PLAIN + bytes(300),
    "no text": b"\xe9\xff\n" + b"[" * 5000 + b"\n" + PLAIN,
    "gzip": gzip.compress(codecs.BOM_UTF8 + PLAIN + LINES[0][:40]),
    "gzip twice": gzip.compress(PLAIN[:999]) + gzip.compress(PLAIN[999:]),
    "gzip unfinished": gzip.compress(PLAIN)[:-8],
}


@pytest.mark.parametrize("block", [97, lines.BLOCK])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_of_a_trace_gives_the_same_counts(path, monkeypatch, variant, block):
    monkeypatch.setattr(lines, "BLOCK", block)
    path.write_bytes(VARIANTS[variant])
    assert (uses_in(path) == uses_of(GRANITE, ROUTES)).all()


def test_an_endless_line_is_skipped_in_bounded_memory(path, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 1 << 20)
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.writelines([*LINES[:5], *[bytes(1 << 20)] * 64, b"\n", *LINES[5:]])
    tracemalloc.start()
    try:
        uses, peak = uses_in(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (uses == uses_of(GRANITE, ROUTES)).all()
    assert peak < 16 << 20


@pytest.mark.parametrize(
    ("recorded", "model", "fields", "reason"),
    [
        (K3, GRANITE, {}, "layer 24"),
        (GRANITE, K3, {}, "layer 0"),
        (dataclasses.replace(GRANITE, experts=40), GRANITE, {}, "expert 39, and the model has 32"),
        (dataclasses.replace(GRANITE, top_k=6), GRANITE, {}, "6 ids, and the model picks 8"),
        (dataclasses.replace(K3, layers=(1, 2, 3)), K3, {}, "end at layer 3"),
        (GRANITE, GRANITE, {"model": "moonshotai/Kimi-K3"}, "recorded from kimi-k3"),
        (GRANITE, GRANITE, {"model": "some/tuned", "config": "g"}, "recorded from some/tuned"),
        (GRANITE, GRANITE, {"model": "/a/folder", "config": "x"}, "recorded from /a/folder"),
    ],
)
def test_another_models_trace_is_refused_with_the_reason(path, recorded, model, fields, reason):
    path.write_bytes(b"".join(lines_of(recorded, draw_routes(recorded, 5), **fields)))
    with pytest.raises(InputError, match=reason):
        uses_in(path, model)


def test_two_tokens_of_a_model_that_picks_half_as_many_are_not_taken_for_one(path):
    other = dataclasses.replace(GRANITE, top_k=4)
    path.write_bytes(b"".join(lines_of(other, draw_routes(other, 4), rows=2)))
    with pytest.raises(InputError, match="comes twice"):
        uses_in(path)


@pytest.mark.parametrize("fields", [{"model": "granite"}, {"model": "/a/copy", "config": "g"}])
def test_a_models_records_are_picked_from_among_others(path, fields):
    others = lines_of(K3, draw_routes(K3, 1), model=K3.name)
    path.write_bytes(b"".join(others + lines_of(GRANITE, ROUTES, **fields) + others))
    assert (uses_in(path) == uses_of(GRANITE, ROUTES)).all()


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"", InputError, "holds no router trace"),
        (b'{"text":"hello"}\n[1]\n', InputError, "holds no router trace"),
        (b'{"layer":0,"ids":[1.5]}\n', InputError, "no router trace .*got `float`"),
        (PLAIN.decode().encode("utf-16"), InputError, "UTF-16"),
        (b"\x1f\x8b" + PLAIN, InputError, "damaged gzip"),
        (b'{"version":2,"layer":0,"ids":[1]}\n', NewerFormatError, "format 2"),
        (b'{"version":3,"routes":{}}\n', NewerFormatError, "format 3"),
        (None, InputError, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_trace_is_refused(path, data, error, message):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(error, match=message):
        uses_in(path)


def pairs_in(path, routing):
    return sorted(
        (layer, *rows.ids[before], *ids)
        for rows in ModelTrace(path, routing)
        for layer, ids, before in zip(rows.layers, rows.ids, rows.before, strict=True)
        if before >= 0
    )


def pairs_of(routes):
    layers = range(1, routes.shape[1])
    return sorted((n, *token[n - 1], *token[n]) for token in routes for n in layers)


def test_a_tokens_layers_are_paired_across_split_records_and_other_requests(path):
    records = []
    for layer in GRANITE.layers:
        for request, rows in ("a", slice(0, 5)), ("b", slice(7, 12)), ("a", slice(5, 7)):
            ids = ROUTES[rows, layer].ravel().tolist()
            records.append(json.dumps({"step": 4, "layer": layer, "ids": ids, "request": request}))
    path.write_text("\n".join(records))
    assert pairs_in(path, GRANITE) == pairs_of(ROUTES)


def write(writer, routes, **options):
    for layer in GRANITE.layers:
        ids = routes[:, layer]
        fields = {"request": "r", "step": 0, "layer": layer, "position": 7, "ids": ids}
        writer.write(GRANITE, "here", **fields, weights=np.float32(1 / (ids + 3)), **options)


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_written_trace_is_upstreams_and_is_read_without_its_rejected_rows(path, is_synced):
    path.write_bytes(LINES[0][:40])
    writer = TraceWriter(path, is_synced)
    write(writer, ROUTES[:4], rejected=[1, 3])
    writer.close()
    record = json.loads(path.read_bytes().splitlines()[1])
    assert list(record)[:4] == ["step", "layer", "ids", "w"]
    assert record["w"] == [round(1 / (expert + 3), 5) for expert in record["ids"]]
    assert (record["model"], record["request"], record["position"]) == (GRANITE.name, "r", 7)
    assert (uses_in(path) == uses_of(GRANITE, ROUTES[[0, 2]])).all()
    assert pairs_in(path, GRANITE) == pairs_of(ROUTES[[0, 2]])
    assert not uses_in(path, origin="here").any()


def test_a_writer_that_cannot_write_says_so_and_goes_on_when_it_can(path):
    path.mkdir()
    writer = TraceWriter(path, is_synced=True)
    write(writer, ROUTES[:1])
    assert "Is a directory" in wait_until(lambda: writer.failure)
    wait_until(lambda: writer._queued == writer._taken)
    path.rmdir()
    write(writer, ROUTES[1:2])
    writer.close()
    assert (uses_in(path) == uses_of(GRANITE, ROUTES[1:2])).all()
    assert path.stat().st_mode & 0o077 == 0


def test_a_writer_drops_records_rather_than_pile_them_up(path, monkeypatch):
    monkeypatch.setattr("deltafin.warmer.traces.writer.MOST_WAITING", 1000)
    monkeypatch.setattr("deltafin.warmer.traces.writer.BUFFERED_S", 60)
    writer = TraceWriter(path)
    write(writer, ROUTES)
    writer.close()
    assert "does not keep up" in writer.failure
    assert len(path.read_bytes().splitlines()) == 1
