import json
import math

import msgspec
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.drafts.dspark import Config
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels import mlx_backend
from deltafin.client.profile import Profile
from support import k3_plan
from support.draft_models import eager, make_dspark
from support.dspark_reference import dspark_draft, float64_tensors
from support.internals import engine_of, shared_of
from support.running import Notes

PROMPT = [(37 * place) % 500 for place in range(40)]


@pytest.fixture(scope="module")
def dspark(tmp_path_factory, tiny_k3):
    return make_dspark(tmp_path_factory.mktemp("dspark"), tiny_k3)


def record(model):
    """The list to which each draft of seven is added, with the ids that it follows."""
    drafter, drafts = shared_of(eager(model, 7)).drafter, []
    proposed = drafter.draft_tokens

    def recording(newest, histories):
        hidden = np.array(drafter.block(newest, histories))
        drafts.append((histories[0].offset, hidden, list(proposed(newest, histories))))
        return drafts[-1][-1]

    drafter.draft_tokens = recording
    return drafts


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_every_draft_of_an_answer_is_the_plain_statements(
    common_home, tiny_k3, dspark, backend, monkeypatch
):
    monkeypatch.setattr(mlx_backend, "PIECE", 4096)
    with load(tiny_k3, draft=dspark, backend=backend, home=common_home, saved_state=0) as model:
        assert engine_of(model).backend.name == backend
        drafts = record(model)
        ids = PROMPT + model.complete(PROMPT, max_new=6).finish().output_ids
        step = SequenceStep(ids, engine_of(model).network.make_cache(), taps=[0, 2, 4])
        engine_of(model).run([step], Profile())
        residuals = [np.array(step.residuals[layer]) for layer in step.taps]
    main = float64_tensors(tiny_k3)
    assert len(drafts) >= 3
    for seen, hidden, proposed in drafts:
        rows = [each[:seen] for each in residuals]
        expected = dspark_draft(
            dspark, main[k3_plan.EMBEDDING], main[k3_plan.HEAD], rows, ids[seen]
        )
        np.testing.assert_allclose(hidden, expected[0], atol=1e-3)
        assert [drafted.token for drafted in proposed] == expected[1]
        chances = 1 / (1 + np.exp(-expected[2]))
        np.testing.assert_allclose([drafted.chance for drafted in proposed], chances, atol=1e-3)


def test_saved_state_brings_dsparks_own_back_and_no_other_dsparks(
    common_home, tiny_k3, dspark, tmp_path
):
    def run(draft):
        with load(tiny_k3, draft=draft, home=common_home) as model:
            drafts = record(model)
            cached = model.complete(PROMPT[1:], max_new=3).finish().stats.cached_tokens
        return cached, drafts[0][1]

    (cold, first), (warm, again) = run(dspark), run(dspark)
    assert (cold, warm) == (0, len(PROMPT) - 2)
    np.testing.assert_array_equal(first, again)
    assert run(make_dspark(tmp_path, tiny_k3, target_layer_ids=[1, 2, 3]))[0] == 0


def test_forced_ids_leave_dspark_in_step(common_home, tiny_k3, dspark):
    question, notes = [{"role": "user", "content": "Hi"}], Notes()
    options = {"max_new": 24, "think_budget": 3, "effort": "low"}
    with load(tiny_k3, draft="off", home=common_home, saved_state=0) as model:
        plain = model.chat(question, **options).finish()
    with load(tiny_k3, draft=dspark, home=common_home, saved_state=0, observer=notes) as model:
        drafts = record(model)
        assert model.chat(question, **options).finish().output_ids == plain.output_ids
    assert drafts[-1][0] >= len(plain.prompt_ids) + 20
    assert not notes.warned


def test_dspark_for_another_model_is_refused(common_home, tiny_granite, dspark):
    with pytest.raises(DeltafinError, match=r"--draft: .* a model of 5 layers.* has 3 layers"):
        load(tiny_granite, draft=dspark, home=common_home)


@pytest.mark.shared
def test_the_real_config_gives_the_real_files_tensors(shared):
    config = json.loads((shared / "k3/dspark-config.json").read_text())
    shapes = [*msgspec.convert(config, Config).shapes().values(), (163840, 7168)]
    header = 7_124_633_450 - 2 * sum(map(math.prod, shapes))
    assert len(shapes) == 68
    assert 68 * 80 < header < 68 * 130
