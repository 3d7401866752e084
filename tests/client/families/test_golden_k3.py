"""The tiny K3 against the outputs of Moonshot's own code."""

import json

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from support.running import slots, trace

pytestmark = pytest.mark.shared
BACKENDS = ["native", pytest.param("mlx", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def golden(shared):
    cases = json.loads((shared / "k3/tiny-golden.json").read_text())["cases"]
    return {case["name"]: case for case in cases}, np.load(shared / "k3/tiny-golden.npz")


def _check_logits(model, case, arrays, steps=24):
    got, name = trace(model, case["prompt_ids"], steps), case["name"]
    assert got.ids == case["greedy_ids"][:steps]
    np.testing.assert_allclose(got.logits, arrays[f"{name}_logits"][:steps], rtol=0, atol=1e-3)
    np.testing.assert_array_equal(got.routes, arrays[f"{name}_experts"][:, : got.routes.shape[1]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_case_gives_the_reference_ids_routes_and_logits(home, shared, golden, backend):
    cases, arrays = golden
    with load(shared / "k3/tiny", backend=backend) as model:
        for case in cases.values():
            _check_logits(model, case, arrays)
        for name in ("medium", "stops"):
            reply, case = model.complete(cases[name]["prompt"], max_new=24).finish(), cases[name]
            assert (reply.prompt_ids, reply.output_ids) == (case["prompt_ids"], case["greedy_ids"])
            assert (reply.text, reply.finish_reason) == (case["greedy_text"], case["finish"])
        chat = cases["chat"]
        reply = model.chat(chat["request"]["messages"], effort="low", max_new=24).finish()
        assert (reply.output_ids, reply.reasoning) == (chat["greedy_ids"], chat["greedy_text"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_tier_and_a_cache_of_three_units_give_the_same(home, hub, shared, golden, backend):
    cases, arrays = golden
    folder, case = shared / "k3/tiny", cases["five"]
    hub.publish("test/k3", folder)

    def tiers(model):
        reply = model.complete(case["prompt"], max_new=24).finish()
        assert reply.output_ids == case["greedy_ids"]
        return {tier for tier, size in reply.stats.bytes.items() if size}

    with load("test/k3", backend=backend) as model:
        assert "remote" in tiers(model)
        assert tiers(model) == {"memory"}
    hub.stop()
    stop_daemon(home)
    with load("test/k3", backend=backend, memory=slots(folder, 3)) as model:
        _check_logits(model, case, arrays, steps=6)
        assert model.complete(case["prompt"], max_new=1).finish().stats.bytes["drive"] > 0
