"""A prompt that goes layer by layer as a whole."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.client import load
from deltafin.client.engine.prompt_plan import PromptRoom, whole_within
from deltafin.client.footprint import Footprint
from deltafin.client.store.routes import Routes
from support.checkpoints import make_family, make_k3
from support.drafting import Scripted
from support.internals import engine_of, shared_of
from support.prompts import CHUNK, after_layers, drain, in_short_chunks, random_ids, submit
from support.running import Notes, catalog_of, slots, stored_sizes, trace

PROMPT = random_ids(6 * CHUNK + 1)
OFF = {"draft": "off", "saved_state": "off"}


def small(folder, count=6, **options):
    return load(folder, memory=slots(folder, count), observer=Notes(), **OFF | options)


def answer(model, prompt=PROMPT):
    reply = model.complete(prompt, max_new=3, logprobs=4, routes=True).finish()
    routes = Routes.join(reply._answer.routes)
    return reply.output_ids, reply.logprobs, routes.ids.tolist(), routes.weights.tolist()


def prompt_bytes(model, prompt):
    return model.complete(prompt, max_new=1).finish().stats.bytes["drive"]


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["auto", "90KB", "0"])
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_it_has_the_bits_of_one_pass_wherever_its_rows_wait(
    request, plain, home, monkeypatch, fixture, memory
):
    expected = answer(plain(fixture))
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", memory)
    with small(request.getfixturevalue(fixture)) as model:
        assert answer(in_short_chunks(model)) == expected
        said = model.observer.said("Prompt")
    assert said.startswith("145 tokens go layer by layer")
    assert ("memory" in said, "file" in said) == (memory != "0", memory != "auto")
    assert not model.observer.warned
    assert not home.states.exists()


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear", "mixtral", "olmoe", "qwen3_moe"])
def test_every_family_gives_the_ids_of_its_chunks(home, tmp_path, family):
    with small(make_family(tmp_path / "model", family)) as model:
        expected = trace(model, PROMPT, 3, CHUNK).ids
        assert in_short_chunks(model).complete(PROMPT, max_new=3).finish().output_ids == expected
        assert "layer by layer" in model.observer.said("Prompt")


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_mlx_gives_the_same_ids_from_a_file(request, plain, home, monkeypatch, fixture):
    prompt = PROMPT[: 2 * CHUNK + 3]
    expected = answer(plain(fixture), prompt)[0]
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "0")
    with small(request.getfixturevalue(fixture), backend="mlx") as model:
        assert answer(in_short_chunks(model), prompt)[0] == expected
        assert "a file" in model.observer.said("Prompt")


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 8, 60, 150])
def test_each_unit_is_read_once_whatever_the_cache(home, tmp_path, count):
    folder = make_k3(tmp_path / "k3", num_experts=48, num_experts_per_token=6)
    with small(folder, count) as model:
        once = catalog_of(folder).total_bytes
        assert (
            0.8 * stored_sizes(catalog_of(folder)).sum()
            < prompt_bytes(in_short_chunks(model), random_ids(20 * CHUNK))
            < 1.1 * once
        )


@pytest.mark.slow
def test_a_prompt_of_13000_tokens_reads_the_model_once(home, tiny_k3):
    prompt = random_ids(13_000)
    with small(tiny_k3) as model:
        reply = model.complete(prompt, max_new=1).finish()
        assert reply.stats.bytes["drive"] < 1.1 * catalog_of(tiny_k3).total_bytes
        assert reply.output_ids == trace(model, prompt, 1, 4096).ids


@pytest.mark.parametrize(("count", "chunks", "most"), [(6, 2, 2.2), (2, 5, 2.2)])
def test_prompts_that_come_together_go_whole_only_if_that_reads_less(
    home, tiny_k3, count, chunks, most
):
    with small(tiny_k3) as model:
        store = engine_of(in_short_chunks(model)).store
        before = store.delivered["drive"]
        for seed in range(count):
            submit(model, random_ids(chunks * CHUNK, seed), 1)
        drain(model)
        assert store.delivered["drive"] - before < most * catalog_of(tiny_k3).total_bytes


def test_a_model_that_fits_the_cache_needs_no_room_for_waiting_rows(home, tiny_k3):
    with load(tiny_k3, observer=Notes(), **OFF) as model:
        answer(in_short_chunks(model))
    assert not [text for text in model.observer.informed if text.startswith("Prompt")]


@pytest.mark.slow
def test_a_drafter_sees_the_residuals_of_every_chunk(home, tiny_k3, monkeypatch):
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "200KB")
    seen = []
    with small(tiny_k3) as model:
        for rows in (4096, CHUNK):
            drafter = shared_of(model).drafter = Scripted(lambda ids: [], taps=(1, 3))
            in_short_chunks(model, rows).complete(PROMPT, max_new=1).finish()
            seen.append(np.concatenate([np.array(each) for each in drafter.observed], axis=1))
    assert seen[0].shape[:2] == (2, len(PROMPT))
    np.testing.assert_array_equal(*seen)


@pytest.mark.slow
def test_a_parked_prompt_keeps_its_layers_and_holds_up_nobody(home, tiny_k3, monkeypatch):
    with small(tiny_k3, 12) as model:
        expected, short = answer(in_short_chunks(model))[0], answer(model, [5, 6])
        layers, generation = [], submit(model, PROMPT)

        def park(each):
            if each is generation:
                layers.append(each.step.layer)
                each.park()

        after_layers(monkeypatch, model, park)
        while not generation.is_over:
            generation.resume()
            drain(model)
            assert answer(model, [5, 6]) == short
    assert (layers, generation.answer.output_ids) == ([1, 2, 3, 4, 5], expected)


@pytest.mark.slow
def test_a_cancelled_prompt_ends_within_a_chunk_and_gives_its_memory_back(
    home, tiny_k3, monkeypatch
):
    with small(tiny_k3) as model:
        engine, short = engine_of(in_short_chunks(model)), answer(model, [5, 6])
        size, layer, begun = engine.memory_plan.size, engine.network.halves[0], []
        generation = submit(model, random_ids(30_000))
        engine.backend.most_rows = 256

        def begin(stream, spans, real=layer.begin):
            begun.append(engine.memory_plan.size)
            generation.cancel()
            return real(stream, spans)

        with monkeypatch.context() as patch:
            patch.setattr(layer, "begin", begin)
            drain(model)
        assert generation.answer.finish_reason == "interrupt"
        assert len(begun) == 1
        assert begun[0] > size == engine.memory_plan.size
        assert answer(model, [5, 6]) == short


@pytest.mark.slow
def test_the_rows_go_in_parts_where_neither_memory_nor_the_disk_holds_them(
    plain, home, tiny_k3, monkeypatch
):
    expected = answer(plain())
    with small(tiny_k3) as model:
        plan = engine_of(in_short_chunks(model)).memory_plan
        room = PromptRoom(1 << 30, 30 * plan.footprint.waiting, 30 * plan.footprint.waiting, 0)
        monkeypatch.setattr(plan, "_space", lambda *_: room)
        assert answer(model) == expected
    assert model.observer.said("Prompt").startswith("54 tokens at a time")


sizes = st.integers(0, 1 << 34)


@given(
    st.integers(17, 200_000),
    st.integers(16, 4096),
    st.integers(0, 5),
    st.builds(PromptRoom, sizes, sizes, st.none() | sizes, st.none() | sizes),
)
def test_a_plan_stays_within_its_memory_its_disk_and_the_setting(rows, chunk, taps, space):
    footprint = Footprint(1 << 20, 2000, 90_000, residual=7000, waiting=130_000, routed=9000)
    plan = whole_within(footprint, rows, chunk, rows, taps, space)
    assert 0 <= plan.in_memory <= plan.rows <= rows
    assert plan.in_memory == plan.rows or plan.in_memory % plan.chunk == 0
    assert plan.file_size <= space.disk
    assert space.most_waiting is None or plan.in_memory * plan.waiting <= space.most_waiting
    if plan.rows:
        assert footprint.working(rows, plan.chunk) + plan.size <= space.memory
        assert plan.size <= space.memory // 2
