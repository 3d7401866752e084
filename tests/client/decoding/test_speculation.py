import itertools
import json
from collections import Counter

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.drafts.length import Draft
from deltafin.client.drafts.ngram import NgramDrafter
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.profile import Profile
from support.drafting import Eager, Scripted, knowing
from support.internals import engine_of, forward, shared_of

PROMPT = [*range(40, 70), 5, 80, 113, 40]
HELLO = [{"role": "user", "content": "Hello"}]


def drafting(model, drafter):
    shared_of(model).drafter, shared_of(model).lengths = drafter, Eager()
    return model


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_no_drafter_changes_an_id(plain, fixture, backend):
    model = plain(fixture, backend)
    for options in ({}, {"temperature": 1, "top_p": 0.9, "seed": 7})[: 1 + (backend == "native")]:
        expected = drafting(model, None).complete(PROMPT, max_new=9, **options).finish()
        whole, stats = PROMPT + expected.output_ids, []
        wrongs = lambda _: False, lambda _: True, lambda place: place % 3 == 0
        for drafter in (*(knowing(whole, wrong) for wrong in wrongs), NgramDrafter()):
            reply = drafting(model, drafter).complete(PROMPT, max_new=9, **options).finish()
            assert (reply.output_ids, reply.text) == (expected.output_ids, expected.text)
            stats.append(reply.stats)
        right, wrong, mixed, _ = stats
        assert (right.passes, right.accepted, wrong.passes, wrong.accepted) == (2, 6, 8, 0)
        assert 0 < mixed.accepted < mixed.drafted < wrong.drafted


@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_drafts_widen_to_63_once_they_are_accepted_whole_and_change_no_id(plain, fixture):
    model, widths = plain(fixture), []
    expected = model.complete(PROMPT, max_new=200).finish().output_ids

    class Widest(Eager):
        def draft(self, proposed, most, tally):
            taken = list(itertools.islice(proposed, most))
            widths.append(len(taken))
            return Draft([drafted.token for drafted in taken], taken)

    drafting(model, knowing(PROMPT + expected, lambda place: place == len(PROMPT) + 150))
    shared_of(model).lengths = Widest()
    assert model.complete(PROMPT, max_new=200).finish().output_ids == expected
    assert widths[:4] == [15, 31, 63, 63]


def test_ngram_drafts_save_passes_on_an_answer_that_repeats_its_context(plain):
    model = plain("tiny_granite")
    expected = model.complete(PROMPT, max_new=80).finish()
    reply = drafting(model, NgramDrafter()).complete(PROMPT, max_new=80).finish()
    assert reply.output_ids == expected.output_ids
    assert 0 < reply.stats.accepted == 79 - reply.stats.passes


def test_drafts_go_past_no_stop_and_no_thinking_budget(plain, monkeypatch):
    model = plain()
    free = model.chat(HELLO, effort="low", max_new=14).finish()
    drafter = knowing(free.prompt_ids + free.output_ids)
    for stop_ids, options in [({-1}, {"think_budget": 3}), ({free.output_ids[2]}, {})]:
        monkeypatch.setattr(engine_of(model), "stop_ids", stop_ids)
        expected, got = (
            drafting(model, each).chat(HELLO, effort="low", max_new=14, **options).finish()
            for each in (None, drafter)
        )
        assert got.output_ids == expected.output_ids != free.output_ids
        assert got.stats.accepted


@pytest.mark.slow
def test_sampling_with_drafts_keeps_the_models_distribution(plain):
    model, temperature, count = plain("tiny_granite"), 0.5, 600
    engine = engine_of(model)

    def chances(ids):
        logits = forward(engine, ids, engine.network.make_cache())
        weights = np.exp((logits.astype(float) - logits.max()) / temperature)
        return weights / weights.sum()

    paths, likeliest = {(): 1.0}, {}
    for _ in range(3):
        paths, shorter = {}, paths
        for path, chance in shorter.items():
            row = chances([9, *path])
            likeliest[path] = int(row.argmax())
            paths |= {(*path, int(token)): chance * row[token] for token in np.argsort(-row)[:2]}
    paths = {path: chance for path, chance in paths.items() if chance * count >= 5}
    drafting(model, Scripted(lambda ids: [likeliest.get(tuple(ids[1:]), 3)]))
    model.limit_parallel(100)
    replies = []
    for first in range(0, count, 100):
        seeds = range(first, first + 100)
        some = [model.complete([9], max_new=3, temperature=temperature, seed=n) for n in seeds]
        replies += [reply.finish() for reply in some]
    seen = Counter(tuple(reply.output_ids) for reply in replies)
    observed = np.array([*(seen[path] for path in paths), count - sum(seen[p] for p in paths)])
    expected = count * np.array([*paths.values(), 1 - sum(paths.values())])
    assert len(paths) >= 4
    assert count / 5 < sum(reply.stats.accepted for reply in replies) < count * 0.9
    assert ((observed - expected) ** 2 / expected).sum() < 26.1  # Chi-square: 8 degrees, p = 0.001.


def test_routes_and_residuals_are_those_of_the_accepted_rows_and_the_rest_are_marked(
    plain, monkeypatch
):
    model, reports = plain(), []
    engine, whole = engine_of(model), PROMPT + model.complete(PROMPT, max_new=8).finish().output_ids
    alone = SequenceStep(whole[:-1], engine.network.make_cache(), taps=[0, 2])
    engine.run([alone], Profile())
    drafter = knowing(whole, lambda place: place % 3 == 0, taps=[0, 2])
    monkeypatch.setattr(engine.store, "report", lambda *report: reports.append(report))
    reply = drafting(model, drafter).complete(PROMPT, max_new=8, routes=True).finish()
    np.testing.assert_equal(vars(reply.routes), vars(alone.routes()))
    for layer, seen in zip([0, 2], zip(*drafter.observed, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(seen), alone.residuals[layer])
    rows = [
        row
        for *_, places, kept in reports
        for row in zip(places, kept or itertools.repeat(True), strict=False)
    ]
    assert [place for place, is_kept in rows if is_kept] == [*range(len(whole) - 1)]
    assert sum(not is_kept for _, is_kept in rows) == reply.stats.drafted - reply.stats.accepted > 0


def test_a_drafter_that_fails_or_raves_costs_only_the_drafts(plain):
    model = plain("tiny_granite")
    expected = model.complete(PROMPT, max_new=4).finish().output_ids
    for script in (lambda _: 1 / 0, lambda _: [10**6], lambda _: [-1]):
        reply = drafting(model, Scripted(script)).complete(PROMPT, max_new=4).finish()
        assert (reply.output_ids, reply.stats.drafted) == (expected, 0)
    (warning,) = model.observer.warned
    assert "The drafter failed" in warning


@pytest.mark.slow
@pytest.mark.granite
@pytest.mark.shared
def test_granite_gives_the_reference_ids_with_drafts_and_in_shared_passes(
    home, granite_files, shared
):
    cases = json.loads((shared / "granite/golden.json").read_text())["cases"]
    cases = {case["name"]: case for case in cases}
    with load(granite_files, memory="3GB") as model:

        def ask(name, max_new):
            return model.complete(cases[name]["prompt_ids"], max_new=max_new)

        replies = {name: ask(name, 40) for name in ("copy", "prose", "capital")}
        for name, reply in replies.items():
            assert reply.finish().output_ids[:32] == cases[name]["output_ids"][:32]
        assert replies["copy"].stats.accepted > 10
        prose = cases["prose"]
        drafting(model, knowing(prose["prompt_ids"] + prose["output_ids"], lambda _: True))
        reply = ask("prose", 16).finish()
        assert (reply.output_ids, reply.stats.accepted) == (prose["output_ids"][:16], 0)
