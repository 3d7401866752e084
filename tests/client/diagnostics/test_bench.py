"""`deltafin bench`: what it measures, what it leaves alone, and what it concludes."""

import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from deltafin.cli.deltafin import app
from deltafin.client import DeltafinError, Observer
from deltafin.client.diagnostics import bench, memory_speed
from deltafin.client.diagnostics.bottleneck import MeasuredDecoding, find_limit
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.units import CATALOG, Catalog, Kind
from deltafin.tiers.names.origin import ALIASES
from support.hosts import Host
from support.running import stored_sizes

GB = 10**9


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name in ("DRIVE_S", "MEMORY_S", "WARM_S", "DECODE_S"):
        monkeypatch.setattr(bench, name, 0.02)
    monkeypatch.setattr(memory_speed, "MEMORY_SAMPLE", 2**22)


def measured(tokens=None, **flags):
    return bench.run_bench(load_settings(**flags), tokens, Observer())


def set_up(*line):
    assert CliRunner().invoke(app, ["setup", *line], catch_exceptions=False).exit_code == 0


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("rate", "sizes", "waiting", "drives", "expected"),
    [
        (20, (1, 0, 0), 0.0, 4, (25, "memory", 0.8, "memory")),
        (5, (1, 0, 0), 0.0, 4, (25, "memory", 0.2, "computing")),
        (0.03, (20, 100, 0), 0.5, 4, (0.04, "drive", 0.75, "drive")),
        (0.03, (20, 100, 0), 0.1, 4, (0.04, "drive", 0.75, "drive")),
        (0.01, (20, 100, 0), 0.1, 4, (0.04, "drive", 0.25, "computing")),
        (1, (9, 1, 0), 0.5, 4, (2.5, "memory", 0.4, "drive")),
        (0.01, (20, 100, 5), 0.9, 4, (0.04, "drive", 0.25, "network")),
        (1, (4, 1, 0), 0.9, None, (5, "memory", 0.2, "network")),
    ],
)
def test_the_tighter_of_drives_and_memory_is_the_limit(rate, sizes, waiting, drives, expected):
    sizes = dict(zip(("memory", "drive", "remote"), (size * GB for size in sizes), strict=True))
    limit = find_limit(
        MeasuredDecoding(2, rate, sizes, waiting), "m", drives and drives * GB, 25 * GB
    )
    assert (limit.tokens_per_s, limit.set_by, limit.share, limit.cause) == pytest.approx(expected)


def test_without_a_model_it_measures_the_machine_and_leaves_nothing(home):
    result = CliRunner().invoke(app, ["bench"])
    assert [line.split()[0] for line in result.stdout.splitlines()[:3]] == [
        "Processor",
        "Memory",
        "Drive",
    ]
    assert "deltafin setup granite" in result.stdout
    assert os.listdir(home.root.parent) == []  # noqa: PTH208
    with pytest.raises(DeltafinError, match="deltafin setup kimi-k3"):
        measured(model="kimi-k3")


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_a_token_is_charged_the_spine_and_its_experts(home, tiny_granite, backend):
    before = contents(tiny_granite)
    line = ["bench", "--model", str(tiny_granite), "--tokens", "5", "--backend", backend, "--json"]
    result = json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)
    catalog = Catalog.load(next(home.models.glob(f"*/{CATALOG}")))
    # A folder's spine is packed in memory, and its experts are not.
    spine = stored_sizes(catalog) @ catalog.is_of(Kind.MATRIX)
    least = spine + catalog.bytes_of(Kind.EXPERT) * 2 // 8
    decoding, limit = result["decoding"], result["limit"]
    used = sum(decoding["bytes_per_token"].values())
    assert least <= used <= least + catalog.sizes.max()  # And the unit of the token's embedding.
    assert decoding["tokens"] == 5
    assert 0 < decoding["overhead_s"] < 1 / decoding["tokens_per_s"]
    assert limit["share"] == pytest.approx(decoding["tokens_per_s"] / limit["tokens_per_s"])
    assert list(result["drive_speeds"]) == [str(tiny_granite)]
    assert contents(tiny_granite) == before


def test_a_slow_model_is_timed_for_two_tokens(home, tiny_k3, monkeypatch):
    monkeypatch.setattr(bench, "DECODE_S", 1e-6)
    text = CliRunner().invoke(app, ["bench", "--model", str(tiny_k3)]).stdout
    assert "tokens a second, over 2," in text
    assert "of the limit" in text and "ms of a token" in text


@pytest.mark.slow
def test_a_mostly_remote_model_is_decoded_only_on_request(home, hub, tiny_k3, monkeypatch):
    hub.publish("some/k3", tiny_k3)
    set_up("some/k3", "--stream")
    monkeypatch.setattr(bench, "MOST_MISSING", 0)
    stored, result = contents(home.drive), measured()
    assert result.decoding is None
    assert "--tokens" in result.note
    assert list(result.drive_speeds) == [str(home.root)]
    assert contents(home.drive) == stored
    assert measured(tokens=2).decoding.tokens == 2
    assert len(contents(home.drive)) > len(stored)


@pytest.mark.slow
def test_each_drive_of_a_model_with_an_alias_is_measured(home, hub, tiny_granite, tmp_path):
    hub.publish(ALIASES["granite"], tiny_granite)
    (drive := tmp_path / "second").mkdir()
    set_up("granite", "--full", "--drive", str(drive))
    result = measured(tokens=1)
    assert (result.model, result.decoding.tokens) == ("granite", 1)
    assert set(result.drive_speeds) == {str(home.root), str(drive)}
    assert result.drives_together >= max(result.drive_speeds.values())


@pytest.mark.slow
def test_a_model_on_another_host_has_no_drive_here(home, tiny_granite, tmp_path):
    with Host(tmp_path / "host") as host:
        host.install(tiny_granite)
        host.admit(home)
        result = measured(tokens=2, store=host.address)
    assert (result.drive_speeds, result.limit.set_by) == ({}, "memory")
    assert result.decoding.tokens == 2


def test_its_text_reaches_neither_a_trace_nor_the_saved_states(home, tiny_granite, tmp_path):
    trace = tmp_path / "trace.jsonl"
    measured(tokens=1, model=str(tiny_granite), trace="sync", trace_path=str(trace))
    assert not trace.exists()
    assert not list(home.states.glob("*"))


def test_bad_arguments_are_refused_before_anything_starts(home, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "copy", ignore=lambda *_: ["config.json"])
    for line, word in (
        (["--model", str(folder)], "config.json"),
        (["--json", "replay", "x"], "after"),
    ):
        with pytest.raises(DeltafinError, match=word):
            CliRunner().invoke(app, ["bench", *line], catch_exceptions=False)
    assert find_daemon(home) is None
