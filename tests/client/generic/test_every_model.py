"""Walks every mixture of experts in the installed mlx-lm, against stock mlx-lm in float32."""

import re
from pathlib import Path

import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.engine.long_step import LongStep
from deltafin.client.engine.prompt_plan import PromptPlan
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.families import FAMILIES
from deltafin.client.kernels import _native
from deltafin.client.profile import Profile
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_k3
from support.generic_models import CHANGES, PROMPT, close_to, make_published, moe_files, twin_of
from support.homes import shared_home
from support.internals import engine_of, forward
from support.running import Notes, trace
from support.saved_state import assert_goes_on_from_disk
from support.stock import stock_greedy

QUICK = ("qwen3_next",)
STEPS = 5
MEMORY = "300KB"
DOCS = Path(__file__).resolve().parents[3] / "docs/families.md"


def _documented():
    """By file, its status in the manual's table, and the words of its refusal."""
    section = DOCS.read_text().partition("| In the generic family |")[2].partition("\n\n")[0]
    rows = (line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| "))
    found = {}
    for status, names, why in rows:
        told = status.strip(), why.partition(";")[0].strip()
        found |= dict.fromkeys(re.findall(r"`(\w+)`", names), told)
    return found


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        off = {"draft": "off", "saved_state": "off", "memory": MEMORY, "backend": "native"}
        yield lambda folder, **options: load(folder, home=home.root, **off, **options)


def test_the_manuals_table_and_the_walk_have_every_file_and_at_least_30_run():
    documented = _documented()
    assert set(documented) == set(CHANGES) == set(moe_files())
    running = {name for name, (status, _) in documented.items() if status.startswith("Runs")}
    assert len(running - set(FAMILIES)) >= 30


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CHANGES]
)
def test_a_model_gives_stock_logits_or_is_refused_as_the_manual_says(
    name, opened, tmp_path, monkeypatch
):
    monkeypatch.setenv("DELTAFIN_FAMILY", "generic")
    status, why = _documented()[name]
    folder = (
        make_k3(tmp_path / name) if name == "kimi_k3" else make_published(tmp_path / name, name)
    )
    if status in ("Refused", "Runs once converted"):
        with pytest.raises(DeltafinError, match=name) as refusal:
            opened(folder)
        assert why and why.lower() in str(refusal.value).lower()
        if status == "Refused":
            return
        folder = make_published(tmp_path / "converted", name, is_converted=True)
    ids, logits = stock_greedy(twin_of(folder), PROMPT, STEPS)
    notes = Notes()
    with opened(folder, observer=notes) as model:
        engine = engine_of(model)
        assert notes.said("Family").startswith("generic")
        assert engine.memory_plan.plan.cache < engine.store.catalog.total_bytes
        _gives_logits_from_the_store(model, logits, monkeypatch)
        _shares_passes_and_takes_rows_back(engine, ids, logits)
        is_off = any(text.startswith("Whole-prompt passes") for text in notes.informed)
        assert is_off == ("chunks" in status)
        if not is_off:
            _takes_a_prompt_whole(engine, ids, logits)
        assert_goes_on_from_disk(model, PROMPT, ids, tmp_path, monkeypatch)


def test_native_kernels_attend_for_our_caches_and_never_for_mlx_lms_own(
    opened, tmp_path, monkeypatch
):
    rows, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda q, *rest: rows.append(len(q)) or attend(q, *rest))
    folder = make_published(tmp_path / "next", "qwen3_next")
    with opened(folder) as model:
        rows.clear()
        got = trace(model, PROMPT, 2, chunk=len(PROMPT))
        assert set(rows) == {len(PROMPT), 1}
        rows.clear()
        close_to(got.logits, stock_greedy(twin_of(folder), PROMPT, 2)[1])
        assert not rows


def _gives_logits_from_the_store(model, logits, monkeypatch):
    store, taken = engine_of(model).store, set()
    take, catalog = store.take, store.catalog

    def noting(units):
        leases = take(units)
        taken.update(lease.unit for lease in leases)
        return leases

    monkeypatch.setattr(store, "take", noting)
    got = trace(model, PROMPT, STEPS, chunk=18)
    close_to(got.logits, logits)
    by_layer = zip(catalog.expert_ranges.values(), got.routes, strict=True)
    routed = {units[number] for units, ids in by_layer for number in np.unique(ids)}
    assert taken & set(catalog.of_kind(Kind.EXPERT).tolist()) == routed
    resident = (p for unit in catalog.of_kind(Kind.RESIDENT) for p in catalog.pieces_of(unit))
    large = r"(experts?|switch_mlp)\..*proj\.weight|\.[qkvo]_proj\.weight"
    assert not [each.tensor.name for each in resident if re.search(large, each.tensor.name)]


def _shares_passes_and_takes_rows_back(engine, ids, logits):
    state = engine.network.make_cache()
    forward(engine, PROMPT, state)
    drafted = SequenceStep([*ids[:2], 7, 9], state, scored=4)
    prompt = SequenceStep([*PROMPT, 7], engine.network.make_cache(), marks=[len(PROMPT)])
    engine.run([drafted, prompt], Profile())
    close_to(drafted.logits[:2], logits[1:3])
    close_to(forward(engine, ids[2:3], drafted.state_after(2)), logits[3])
    close_to(forward(engine, ids[:1], prompt.state_after(len(PROMPT))), logits[1])
    close_to(forward(engine, ids[:1], state), logits[1])


def _takes_a_prompt_whole(engine, ids, logits):
    plan = PromptPlan(8, len(PROMPT), len(PROMPT), holds_spine=True)
    step = LongStep(PROMPT, engine.network.make_cache(), plan=plan, new_file=None, new_scratch=None)
    engine.run([step], Profile())
    close_to(step.logits, logits[:1])
    close_to(forward(engine, ids[:1], step.state_after(len(PROMPT))), logits[1])
