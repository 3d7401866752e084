"""A prompt that is cut off goes on from its last finished layer."""

import json
import os
import signal
import stat
import subprocess
import sys
import time

import pytest

from deltafin.client import load
from deltafin.client.engine import memory_plan
from deltafin.client.saved import prompts
from deltafin.client.saved.prompt_folders import LIFE_S, RECORD, prompt_folders
from support.drafting import Scripted
from support.internals import engine_of, shared_of
from support.pools import TESTS
from support.prompts import CHUNK, after_layers, drain, in_short_chunks, random_ids, submit
from support.running import Notes, flip_bit, run, slots

PROMPT = random_ids(4 * CHUNK + 5)
KILLED = """
import json, os, signal, sys
from deltafin.client import load
from deltafin.client.decoding.generation import Generation
from support.prompts import in_short_chunks
real = Generation.note_layer
def note_layer(generation, seconds):
    real(generation, seconds)
    if generation.step.layer == 3:
        os.kill(os.getpid(), signal.SIGKILL)
Generation.note_layer = note_layer
model = load(sys.argv[1], memory=int(sys.argv[2]), draft="off")
in_short_chunks(model).complete(json.loads(sys.argv[3])).finish()
"""


@pytest.fixture
def opened(home, tiny_k3, monkeypatch):
    """Call it for a model whose long prompts wait in files."""
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "0")

    def open_model(folder=tiny_k3, count=6, rows=CHUNK, **options):
        model = load(folder, memory=slots(folder, count), draft="off", observer=Notes(), **options)
        return in_short_chunks(model, rows)

    return open_model


def answer(model, prompt=PROMPT):
    reply = model.complete(prompt, max_new=3, logprobs=4).finish()
    return reply.output_ids, reply.logprobs


def run_until(model, layers, action=lambda generation: generation.cancel(), prompt=PROMPT):
    """Has the action taken once the prompt has been through so many layers, in all its steps."""
    with pytest.MonkeyPatch.context() as patch:
        seen, generation = [], submit(model, prompt)

        def count(each):
            seen.append(each.step.layer)
            if len(seen) == layers:
                action(each)

        after_layers(patch, model, count)
        drain(model)
    return generation, seen


def has_resumed(model, layer):
    return any(f"going on after layer {layer} of" in text for text in model.observer.informed)


@pytest.mark.slow
def test_a_killed_prompt_goes_on_with_other_chunks_and_memory_and_leaves_nothing(
    plain, opened, home, tiny_k3, monkeypatch
):
    line = [sys.executable, "-c", KILLED, tiny_k3, str(slots(tiny_k3, 6)), json.dumps(PROMPT)]
    killed = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(TESTS)}, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    (folder,) = prompt_folders(home.states)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "150KB")
    with opened(rows=17) as model:
        assert answer(model) == answer(plain())
        assert has_resumed(model, 3)
        assert prompt_folders(home.states) == []
        # The state at its last token but one has come through the checkpoint too.
        again = model.complete(PROMPT, max_new=3, logprobs=4).finish()
    assert (again.output_ids, again.logprobs) == answer(plain())
    assert again.stats.cached_tokens == len(PROMPT) - 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_a_cancelled_prompt_computes_no_layer_twice(request, plain, opened, fixture, backend):
    prompt = PROMPT[: 2 * CHUNK + 1]
    with opened(request.getfixturevalue(fixture), backend=backend) as model:
        _, first = run_until(model, 1, prompt=prompt)
        _, second = run_until(model, 1, prompt=prompt)
        generation, rest = run_until(model, None, prompt=prompt)
    assert [*first, *second, *rest] == [*range(1, engine_of(model).network.layers + 1)]
    assert generation.answer.output_ids == answer(plain(fixture), prompt)[0]


@pytest.mark.parametrize(("rows", "layers", "resumed"), [(4096, 2, 2), (40, 7, 2)])
def test_rows_in_memory_are_kept_only_after_a_minute_of_work(
    plain, opened, home, monkeypatch, rows, layers, resumed
):
    with opened(count=500, rows=rows) as model:
        run_until(model, 2, prompt=PROMPT[::-1])
        assert prompt_folders(home.states) == []
        monkeypatch.setattr(prompts, "EVERY_S", 0)
        run_until(model, layers)
    with opened(count=500) as model:
        assert answer(model) == answer(plain())
        assert has_resumed(model, resumed)
    assert prompt_folders(home.states) == []


@pytest.mark.slow
def test_it_goes_on_though_its_own_files_have_taken_the_disks_room(plain, opened, monkeypatch):
    with opened() as model:
        run_until(model, 3)
        monkeypatch.setattr(memory_plan, "DISK_SHARE", 1 << 60)
        assert answer(model) == answer(plain())
    assert has_resumed(model, 3)


@pytest.mark.slow
def test_only_the_newest_few_are_kept(opened, home, monkeypatch):
    monkeypatch.setattr("deltafin.client.saved.prompt_folders.MOST_KEPT", 2)
    with opened() as model:
        for seed in range(4):
            run_until(model, 1, prompt=random_ids(2 * CHUNK, seed))
        answer(model, [5])
        assert len(prompt_folders(home.states)) == 2
        answer(model, random_ids(2 * CHUNK, 3))
    assert has_resumed(model, 1)


@pytest.mark.slow
def test_a_drafters_residuals_come_through_a_checkpoint(opened):
    seen = []
    for stop in (None, 3):
        with opened(saved_state="off" if stop is None else None) as model:
            drafter = shared_of(model).drafter = Scripted(lambda ids: [], taps=(1, 3))
            if stop:
                run_until(model, stop)
            model.complete(PROMPT, max_new=1).finish()
            seen.append([[rows.tolist() for rows in chunk] for chunk in drafter.observed])
    assert has_resumed(model, 3)
    assert seen[0] == seen[1]


@pytest.mark.slow
def test_a_beginning_that_another_request_saved_meanwhile_does_not_cost_the_checkpoint(
    plain, opened
):
    with opened() as model:
        run_until(model, 3)
        answer(model, [*PROMPT[:9], 1])
        answer(model, PROMPT[:9])
        assert answer(model) == answer(plain())
        assert has_resumed(model, 3)


@pytest.mark.slow
def test_damage_to_any_of_its_files_is_noticed_and_the_prompt_starts_again(plain, opened, home):
    with opened() as model:
        for number in range(5):
            prompt = random_ids(3 * CHUNK, number)
            run_until(model, 3, prompt=prompt)
            (folder,) = prompt_folders(home.states)
            files = sorted(path for path in folder.iterdir() if path.stat().st_size)
            assert len(files) == 5
            path = [*[p for p in files if p.suffix == ".rows"], folder / "layers", folder / RECORD][
                number
            ]
            flip_bit(path, path.stat().st_size // 2)
            assert answer(model, prompt) == answer(plain(), prompt)
            assert "is damaged, so its prompt is computed again" in model.observer.warned.pop()
        assert not has_resumed(model, 3)


@pytest.mark.slow
def test_a_file_that_goes_bad_under_a_running_prompt_costs_only_time(plain, opened, home):
    def harm(_):
        for path in prompt_folders(home.states)[0].glob("*.rows"):
            flip_bit(path, 5)

    with opened() as model:
        generation, _ = run_until(model, 2, harm)
    assert generation.answer.output_ids == answer(plain())[0]
    (warning,) = model.observer.warned
    assert "has failed (it is damaged), so the prompt starts again without one" in warning


def test_a_later_releases_checkpoint_is_left_alone(plain, opened, home):
    with opened() as model:
        run_until(model, 2)
        record = prompt_folders(home.states)[0] / RECORD
        record.write_text('{"version": 2}')
        assert answer(model) == answer(plain())
    assert "upgrade Deltafin" in model.observer.warned[0]
    assert record.read_text() == '{"version": 2}'


@pytest.mark.slow
def test_the_same_prompt_twice_at_once_gives_two_right_answers(plain, opened, home):
    with opened() as model, opened() as other:
        generation, _ = run_until(model, 2, lambda each: each.park())
        assert answer(other) == answer(plain())
        generation.resume()
        drain(model)
    assert generation.answer.output_ids == answer(plain())[0]
    assert prompt_folders(home.states) == []


@pytest.mark.slow
def test_forget_deletes_it_even_while_its_prompt_runs(plain, opened, home):
    with opened() as model:
        generation, _ = run_until(model, 2, lambda each: each.park())
        assert run("deltafin", "forget").returncode == 0
        assert prompt_folders(home.states) == []
        left = []
        with pytest.MonkeyPatch.context() as patch:
            after_layers(patch, model, lambda _: left.extend(prompt_folders(home.states)))
            generation.resume()
            drain(model)
    assert (generation.answer.output_ids, left) == (answer(plain())[0], [])
    assert not model.observer.warned


@pytest.mark.slow
def test_remove_deletes_it(opened, home, tiny_k3):
    with opened() as model:
        run_until(model, 2)
    assert prompt_folders(home.states)
    assert run("deltafin", "remove", tiny_k3, "--yes").returncode == 0
    assert prompt_folders(home.states) == []


@pytest.mark.slow
def test_it_is_deleted_after_a_day_unless_its_prompt_still_runs(opened, home):
    def age(seconds):
        for folder in prompt_folders(home.states):
            os.utime(folder, (time.time() - seconds,) * 2)
        opened(saved_state="off").close()
        return len(prompt_folders(home.states))

    with opened() as model:
        run_until(model, 2, lambda each: each.park())
        assert age(LIFE_S + 60) == 1
    assert (age(LIFE_S - 60), age(LIFE_S + 60)) == (1, 0)


@pytest.mark.slow
def test_without_saved_state_its_files_never_have_a_name(opened, home):
    def look(_):
        found.extend(path for path in home.root.rglob("*") if path not in before)

    with opened(saved_state="off") as model:
        before, found = set(home.root.rglob("*")), []
        run_until(model, 2, look)
    assert "a file" in model.observer.said("Prompt")
    assert [path for path in found if "heat" not in path.name] == []
