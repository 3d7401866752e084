"""Memory plans, against a real daemon on a make-believe machine."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from deltafin.cli.actions.setup import SetupOptions, set_up
from deltafin.client import DeltafinError, ExpertStore, load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.engine import memory_needs, memory_plan
from deltafin.client.engine.description import ModelFiles
from deltafin.daemon.cache.budget import headroom
from deltafin.daemon.protocol import find_daemon
from support.checkpoints import make_granite
from support.converting import Fp8, convert
from support.internals import engine_of
from support.running import Notes, catalog_of, slots, started, wait_until
from support.starved_daemon import TOTAL
from support.stock import stock_greedy

PROMPT = [5, 80, 113]
HEADROOM = headroom(TOTAL)


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    """Call it with the bytes that are free above the headroom. The first call starts the daemon."""
    file = tmp_path / "free"
    monkeypatch.setenv("DELTAFIN_DRAFT", "off")
    monkeypatch.setenv("DELTAFIN_SAVED_STATE", "off")
    with contextlib.ExitStack() as stack:

        def set_free(size, rest_after_s=300):
            file.with_suffix(".new").write_text(str(HEADROOM + size))
            file.with_suffix(".new").replace(file)
            if not find_daemon(home):
                script = [sys.executable, "-m", "support.starved_daemon", file, str(rest_after_s)]
                path = {"PYTHONPATH": str(Path(__file__).parents[2])}
                daemon = stack.enter_context(started(script, env=os.environ | path))
                stack.callback(lambda: (daemon.terminate(), daemon.wait()))
                wait_until(lambda: find_daemon(home))

        yield set_free


@pytest.mark.slow
def test_pressure_mid_answer_takes_memory_back_and_changes_no_token(home, machine, tiny_k3):
    machine(4 * 10**9)
    notes = Notes()
    with load(tiny_k3, observer=notes) as model:
        assert "holds all of the spine and all of the experts" in notes.said("Memory")
        reply = model.complete(PROMPT, max_new=12)
        for _ in range(4):
            next(reply)
        assert ask_daemon(home).memory_used > slots(tiny_k3, 50)
        machine(-HEADROOM)
        wait_until(lambda: ask_daemon(home).memory_used <= slots(tiny_k3, 2))
        assert reply.finish().output_ids == stock_greedy(tiny_k3, PROMPT, 12)[0]
    assert "Memory is short" in notes.warned[0]


@pytest.mark.slow
def test_an_idle_daemon_gives_memory_back_and_takes_it_again(home, machine, tiny_k3):
    machine(4 * 10**9, rest_after_s=1.5)
    with load(tiny_k3) as model:
        first = model.complete(PROMPT, max_new=3).finish()
        wait_until(lambda: ask_daemon(home).memory_used <= slots(tiny_k3, 2))
        second = model.complete(PROMPT, max_new=3).finish()
        assert second.output_ids == first.output_ids
        assert second.stats.bytes["drive"] > 0 < second.stats.bytes["memory"]


@pytest.mark.slow
def test_a_prompt_that_cannot_fit_is_refused_before_any_read(home, machine, tmp_path):
    machine(0)
    folder = make_granite(tmp_path / "long", max_position_embeddings=10**7)
    with load(folder) as model:
        before = ask_daemon(home).units_read
        with pytest.raises(DeltafinError, match="no room for a prompt of 3,000,000 tokens"):
            model.complete([1] * 3_000_000)
        assert ask_daemon(home).units_read == before
        assert len(model.complete(PROMPT, max_new=2).finish().output_ids) == 2


@pytest.mark.slow
def test_chunks_are_as_long_as_memory_allows_and_give_the_same_ids(
    home, machine, tiny_k3, monkeypatch
):
    monkeypatch.setattr(memory_needs, "FIRST_ROWS", 16)
    monkeypatch.setattr(memory_needs, "LEAST_WORKING", 0)
    prompt, results = [place % 250 for place in range(150)], []
    for free in (0, 4 * 10**9):
        machine(free)
        notes = Notes()
        with load(tiny_k3, backend="native", observer=notes) as model:
            passes, run = [], engine_of(model).run
            engine_of(model).run = lambda steps, *rest, f=run, p=passes: (
                p.append(len(steps[0].ids)) or f(steps, *rest)
            )
            results.append((passes, model.complete(prompt, max_new=1).finish().output_ids))
    (short, short_ids), (long, long_ids) = results
    assert len(short) > 3
    assert (sum(short), long) == (150, [150])
    assert short_ids == long_ids == stock_greedy(tiny_k3, prompt, 1)[0]
    assert "to hold a prompt of 150 tokens" in notes.informed[-1]


def test_a_chunks_memory_follows_what_is_free_now_and_is_given_back(home, machine, tiny_k3):
    machine(8 * 10**9)
    with load(tiny_k3, backend="native") as model:
        plan = engine_of(model).memory_plan
        plan.footprint = memory_plan.Footprint(state=0, per_position=0, per_row=10**7)
        before = ask_daemon(home).memory_budget
        reply = model.complete([1] * 150, max_new=1)
        assert ask_daemon(home).memory_budget < before - 10**9
        reply.finish()
        assert ask_daemon(home).memory_budget >= before
        machine(10**9)
        assert plan.chunk_rows(150, 150, most_rows=4096) == 25


def test_memory_that_is_promised_to_one_client_is_not_promised_again(home, machine, tiny_k3):
    machine(4 * 10**9)
    with ExpertStore.connect(tiny_k3) as first, ExpertStore.connect(tiny_k3) as second:
        first._store.reserve(1, growth=3 * 10**9)
        with pytest.raises(DeltafinError, match=r"needs 3 GB more memory, and 1.8 GB is free"):
            second._store.reserve(1, growth=3 * 10**9)


@pytest.mark.slow
def test_the_plan_grows_with_an_answer_that_goes_on(home, tiny_granite, monkeypatch):
    monkeypatch.setattr(memory_needs, "FIRST_POSITIONS", 4)
    monkeypatch.setattr(memory_needs, "FIRST_ROWS", 1)
    monkeypatch.setattr(memory_needs, "LEAST_WORKING", 0)
    notes = Notes()
    with load(tiny_granite, backend="native", observer=notes) as model:
        before = engine_of(model).memory_plan.size
        model.complete([7] * 3, max_new=300).finish()
        assert engine_of(model).memory_plan.size > before
    assert "tokens of context" in notes.informed[-1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tuned", "generic"])
def test_a_dry_run_expects_the_memory_that_a_load_then_plans_with_its_temporaries(
    home, tiny_granite, tmp_path, monkeypatch, family
):
    monkeypatch.setenv("DELTAFIN_FAMILY", family.replace("tuned", "auto"))
    monkeypatch.setattr(memory_needs, "LEAST_WORKING", 0)
    monkeypatch.setattr(memory_needs, "programs_size", lambda: 0)
    folder, temporaries = convert(tiny_granite, tmp_path / "fp8", Fp8((32, 32))), {}
    files, catalog = ModelFiles(folder, family == "generic"), catalog_of(folder)
    assert files.path == family
    for backend in ("native", "mlx"):
        needs = files.expected_needs(catalog, backend, packs=True)
        with load(folder, backend=backend) as model:
            assert engine_of(model).memory_plan.size == needs.size
        temporaries[backend] = needs.temporaries
    assert temporaries["mlx"] >= 4 * catalog.expert_size and not temporaries["native"]


@pytest.mark.slow
def test_a_folders_dry_run_gives_the_cache_only_what_the_client_would_leave(
    home, tiny_granite, monkeypatch, capsys
):
    options = SetupOptions(False, False, [], None, None, None, dry_run=True)
    set_up(str(tiny_granite), options, as_json=False)
    assert "It fits in memory" in capsys.readouterr().out
    monkeypatch.setattr(memory_needs, "SCRATCH", 500 * 10**12)
    set_up(str(tiny_granite), options, as_json=False)
    said = capsys.readouterr().out
    assert "it takes up to 500 TB of memory" in said and "a token takes" in said
