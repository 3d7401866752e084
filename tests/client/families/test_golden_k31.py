"""The tiny K3.1 against the outputs of Moonshot's K3 code under the indexer's selection."""

import json

import numpy as np
import pytest

from deltafin.client import load
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from support.drafting import Eager, knowing
from support.internals import shared_of
from support.k31 import by_position, overlay_k31, selections
from support.prompts import after_layers, drain, in_short_chunks, submit
from support.running import Notes, run, slots, trace
from support.serving import CHAT, TEXT, serving

pytestmark = pytest.mark.shared
TOP_K = 16
BOTH = pytest.mark.parametrize("backend", ["native", "mlx"])


@pytest.fixture(scope="module")
def reference_k31(shared, tmp_path_factory):
    return overlay_k31(tmp_path_factory.mktemp("k31"), shared)


@pytest.fixture(scope="module")
def cases(shared):
    arrays = np.load(shared / "k31/tiny-golden.npz")
    return {
        case["name"]: case
        | {key: arrays[f"{case['name']}_{key}"] for key in ("logits", "selected")}
        for case in json.loads((shared / "k31/tiny-golden.json").read_text())["cases"]
    }


def expected_selections(case):
    by_row = case["selected"].swapaxes(0, 1).tolist()
    return dict(enumerate(by_row[TOP_K:], TOP_K))


def answer(model, case, count=24):
    return model.complete(case["prompt_ids"], max_new=count).finish()


@pytest.mark.parametrize("backend", ["native", pytest.param("mlx", marks=pytest.mark.slow)])
def test_every_case_gives_the_reference_ids_selections_and_logits(plain, cases, backend):
    model = plain("reference_k31", backend)
    for case in cases.values():
        with selections() as made:
            got = trace(model, case["prompt_ids"], 24)
        assert got.ids == case["greedy_ids"]
        assert by_position(made) == expected_selections(case)
        np.testing.assert_allclose(got.logits, case["logits"], rtol=0, atol=1e-3)


@pytest.mark.slow
@BOTH
def test_a_drafter_that_is_always_wrong_leaves_no_key_behind(plain, cases, backend):
    model = plain("reference_k31", backend)
    for case in cases.values():
        wrong = knowing(case["prompt_ids"] + case["greedy_ids"], lambda _: True)
        shared_of(model).drafter, shared_of(model).lengths = wrong, Eager()
        reply = answer(model, case)
        assert reply.output_ids == case["greedy_ids"]
        assert (reply.stats.accepted, reply.stats.drafted > 24) == (0, True)


@pytest.mark.parametrize("backend", ["native", pytest.param("mlx", marks=pytest.mark.slow)])
def test_cases_that_share_their_passes_keep_their_ids(plain, cases, backend):
    model = plain("reference_k31", backend)
    generations = [submit(model, case["prompt_ids"], 24) for case in cases.values()]
    passes = sum(1 for _ in iter(model.step, False))
    assert passes < 2 * 24
    assert [each.answer.output_ids for each in generations] == [
        case["greedy_ids"] for case in cases.values()
    ]


@pytest.mark.slow
@BOTH
def test_saved_state_has_the_keys_from_before_and_after_the_limit(
    home, reference_k31, cases, backend
):
    with load(reference_k31, backend=backend, draft="off") as model:
        for case in cases.values():
            answer(model, case, 3)
    with load(reference_k31, backend=backend, draft="off") as model:
        for case in cases.values():
            ids = case["prompt_ids"] + case["greedy_ids"][:4]
            reply = model.complete(ids, max_new=20).finish()
            assert reply.stats.cached_tokens > len(case["prompt_ids"])
            assert reply.output_ids == case["greedy_ids"][4:]


@pytest.mark.slow
@BOTH
def test_a_whole_prompt_pass_selects_alike_and_goes_on_from_its_checkpoint(
    home, reference_k31, cases, backend, monkeypatch
):
    case = cases["long"]
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "0")
    options = {"memory": slots(reference_k31, 12), "draft": "off", "observer": Notes()}
    with load(reference_k31, backend=backend, **options) as model, selections() as made:
        with pytest.MonkeyPatch.context() as patch:
            after_layers(patch, model, lambda each: each.step.layer == 5 and each.cancel())
            submit(in_short_chunks(model), case["prompt_ids"])
            drain(model)
        assert answer(model, case, 6).output_ids == case["greedy_ids"][:6]
    assert any("going on after layer 5" in text for text in model.observer.informed)
    expected = expected_selections(case)
    assert by_position(made) == {n: expected[n] for n in range(TOP_K, len(case["prompt_ids"]) + 5)}


@pytest.mark.slow
@BOTH
def test_the_alias_installs_its_pinned_revision_and_the_server_gives_every_case(
    home, hub, shared, reference_k31, cases, backend
):
    repo = ALIASES["kimi-k3.1"]
    hub.publish(repo, reference_k31, REVISIONS[repo])
    hub.publish(repo, shared / "k3/tiny")
    assert "kimi-k3.1 is ready" in run("deltafin", "setup", "kimi-k3.1", "--full").stderr
    with serving("kimi-k3.1", home, backend=backend) as server:
        for case in cases.values():
            options = {"model": "kimi-k3.1", "max_tokens": 24, "temperature": 0}
            if "request" in case:
                (choice,) = server.ask(CHAT, **case["request"], **options)["choices"]
                assert choice["message"]["reasoning_content"] == case["greedy_text"]
            else:
                (choice,) = server.ask(TEXT, prompt=case["prompt"], **options)["choices"]
                assert choice["text"] == case["greedy_text"]
