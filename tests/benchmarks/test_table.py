"""The parts of `make bench` that decide a figure: its clock, its checks, and its widened model."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import table
from benchmarks.measuring import fresh_home
from benchmarks.projection import MACS, project
from benchmarks.results import Results, Row, load_results, markdown
from benchmarks.turns import Run, Work, disagreements, require_ids, take_turns
from benchmarks.wide_granite import make_wide
from deltafin.client import DeltafinError, load
from support.running import trace


def test_engines_take_turns_in_abba_order():
    order = []
    engines = {name: lambda name=name: order.append(name) or Run([], 1.0) for name in "AB"}
    take_turns(engines, 4, is_quiet=True)
    assert "".join(order) == "ABBAABBA"


def test_only_the_tokens_after_the_first_timed_moment_count():
    times = [10.0, 11.0, 11.0, 12.0, 14.0]
    assert Work([0] * 30, 1, []).timed([], 0.0, times[:1]).rate == 3
    assert Work([0], 5, []).timed([], 0.0, times).rate == 4 / 4
    assert Work([0], 5, [], settling=1).timed([], 0.0, times).rate == 2 / 3
    assert Work([0], 5, [], closing=1).timed([], 0.0, times).rate == 3 / 2


def test_other_ids_end_a_case_but_a_peer_may_differ_near_a_tie():
    ids = list(range(10))
    near, far = Run([*ids[:9], 0], 1), Run([*ids[:7], 0, 0, 0], 1)
    assert disagreements("peer", [near, near], ids) == [9]
    for check, runs in (
        (require_ids, [Run(ids, 1), near]),
        (disagreements, [far]),
        (disagreements, [Run(ids, 1), near]),
    ):
        with pytest.raises(SystemExit):
            check("peer", runs, ids)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["table", "k3", "store", "prefetch"])
def test_a_benchmark_that_lacks_fio_says_so_before_it_makes_anything(home, tmp_path, program):
    empty = tmp_path / "empty"
    empty.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{program}"],
        env=os.environ | {"PATH": str(empty), "PYTHONPATH": str(Path(__file__).parents[1])},
        cwd=empty,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, list(empty.iterdir())) == (1, "", [])
    assert done.stderr.endswith("needs fio: install it, or name the other cases.\n")


def test_a_row_is_judged_against_the_hardest_peer(tmp_path):
    common = {"name": "", "title": "T", "unit": "u", "checked": "", "ours": [6, 9, 7]}
    peers = {"low": [2, 2, 20], "high": [10, 10, 1]}
    speed = Row(peers=peers, target=0.8, **common)
    time = Row(peers=peers, target=4.0, is_time=True, **common)
    assert (speed.ratio, speed.is_met, time.ratio, time.is_met) == (0.7, False, 3.5, True)
    assert "| high | 10.0 (1.0 to 10.0) | 0.70x | 0.8x: **missed** |" in markdown([speed])
    beyond = Row(peers={"fio": [4]}, target=0.75, is_share=True, **common)
    assert not beyond.is_met and "**void**" in markdown([beyond])
    Results({}, [speed]).save(path := tmp_path / "results.json")
    assert load_results(path).rows == [speed]
    Results({}, [], version=99).save(path)
    with pytest.raises(DeltafinError, match="format 99"):
        load_results(path)


def test_a_case_that_fails_leaves_no_figure_of_an_earlier_run(tmp_path):
    def row(name):
        return Row(name=name, title=name, unit="u", checked="", ours=[1], peers={"peer": [1]})

    Results({}, [*map(row, ("decode", "status", "help"))]).save(tmp_path / "results.json")
    assert table.measure({"start-up": lambda: sys.exit("Wrong.")}, tmp_path) == ["start-up"]
    assert load_results(tmp_path / "results.json").rows == [row("decode")]
    assert "help" not in (tmp_path / "results.md").read_text()


def test_the_widened_model_routes_and_answers_as_the_original(home, tiny_granite, tmp_path):
    folders, traces = (tiny_granite, make_wide(tiny_granite, tmp_path / "wide")), []
    for folder in folders:
        with load(folder) as model:
            traces.append(trace(model, [5, 6, 7, 8], 6))
    assert traces[0].ids == traces[1].ids
    assert np.array_equal(traces[0].routes, traces[1].routes)
    assert np.allclose(traces[0].logits, traces[1].logits, atol=1e-3)
    sizes = [(folder / "model.safetensors").stat().st_size for folder in folders]
    assert sizes[1] - sizes[0] > 4 * 3 * 8 * 3 * 64 * 32 * 2 - 1000


def test_a_projection_reads_what_the_cache_cannot_hold():
    small, large = (project(mac, 82.9e9, 0.75, 0.7) for mac in MACS)
    # Of 68.7 GB, the system and the client keep 12, half the headroom 3.4, and files 9.1.
    assert small.read == pytest.approx(82.9e9 - 44.2e9 + 25.83e9, rel=1e-3)
    assert small.overhead_s == pytest.approx(93 * 3e-3 + small.read / 17.55e6 * 2e-4, rel=1e-3)
    assert 1 / small.rates[1] == pytest.approx(small.read / 6e9 / 0.75 + small.overhead_s)
    assert large.pinned == 1
    assert large.read == pytest.approx(25.83e9 * (1 - 0.305), rel=1e-2)
    assert large.rates == pytest.approx(
        (1 / (0.997 + 0.544 + 0.484), 1 / (0.997 + 0.484)), rel=1e-2
    )


def test_a_fresh_home_leaves_no_setting_behind():
    before = dict(os.environ)
    with fresh_home():
        assert os.environ["DELTAFIN_DRAFT"] == "off"
    assert os.environ == before
