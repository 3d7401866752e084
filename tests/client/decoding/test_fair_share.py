"""Nobody waits for all of another's prompt. The clock is the test's: a row's layer takes 10 ms."""

import pytest

from deltafin.client import load
from deltafin.client.decoding import pace
from deltafin.client.decoding.fair_share import FairShare
from support.checkpoints import make_k3
from support.internals import engine_of
from support.prompts import after_layers, drain, in_short_chunks, random_ids, submit
from support.running import Notes, slots

LONG = random_ids(100)


class Clock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture(scope="module")
def deep_k3(tmp_path_factory):
    return make_k3(tmp_path_factory.mktemp("deep"), num_hidden_layers=16)


@pytest.fixture(params=[(120, 24), (900, 4096), (900, 50)], ids=["whole", "one pass", "chunks"])
def timed(request, home, deep_k3, monkeypatch):
    count, rows = request.param
    clock, memory = Clock(), slots(deep_k3, count)
    monkeypatch.setattr(pace, "time", clock)
    with load(deep_k3, memory=memory, draft="off", saved_state="off", observer=Notes()) as model:
        for layer in engine_of(model).network.halves:

            def begin(stream, spans, real=layer.begin):
                clock.now += 0.01 * stream[0].shape[1]
                return real(stream, spans)

            monkeypatch.setattr(layer, "begin", begin)
        yield in_short_chunks(model, rows), clock


def behind_a_long_prompt(model, clock, monkeypatch, max_new):
    """The two generations, and for how long each ran."""
    first, later, times = submit(model, LONG), [], {}

    def arrive(_):
        if not later:
            later.append(submit(model, [5, 6, 7], max_new))
            times["arrival"] = clock.now

    with monkeypatch.context() as patch:
        after_layers(patch, model, arrive)
        while model.step():
            times |= {
                each: clock.now for each in (first, *later) if each.is_over and each not in times
            }
    return first, later[0], times[first], times[later[0]] - times["arrival"]


def test_a_short_request_is_done_within_a_quarter_of_the_prompts_time(timed, monkeypatch):
    model, clock = timed
    first, short, first_s, short_s = behind_a_long_prompt(model, clock, monkeypatch, 2)
    assert short_s < first_s / 4
    for generation, prompt in ((first, LONG), (short, [5, 6, 7])):
        ids = generation.answer.output_ids
        assert ids == model.complete(prompt, max_new=len(ids)).finish().output_ids
    bars = [done == total for label, done, total in model.observer.steps if "100 tokens" in label]
    assert sum(bars) == 2


@pytest.mark.slow
def test_a_long_answer_leaves_the_prompt_half_of_the_time(timed, monkeypatch):
    model, clock = timed
    _, answer, first_s, _ = behind_a_long_prompt(model, clock, monkeypatch, 125)
    alone_s = 0.01 * 16 * len(LONG)
    assert len(answer.answer.output_ids) == 125
    assert 1.7 * alone_s < first_s < 2.2 * alone_s


def test_prompts_of_like_lengths_stay_in_one_pass(home, deep_k3, monkeypatch):
    monkeypatch.setattr(FairShare, "is_due", lambda share, each: share.used(each) <= share._least)
    with load(deep_k3, draft="off", saved_state="off") as model:
        generations = [submit(model, random_ids(count), 1) for count in (20, 60, 150)]
        model.step()
        assert all(each.is_over for each in generations)
        drain(model)


def test_one_that_joins_starts_level_and_a_stream_of_them_starves_nobody():
    share, turns = FairShare(), 0
    for number in range(100):
        share.begin(["prompt", number, number + 1])
        if share.is_due("prompt"):
            share.charge({"prompt": 1000}, 1.0)
            turns += 1
        share.charge({number: 1, number + 1: 1}, 0.2)
    assert 8 <= turns <= 21


def test_a_stream_of_short_requests_leaves_a_long_prompt_its_turns(timed):
    model, _ = timed
    first, others = submit(model, LONG, 1), []
    while not first.is_over and len(others) < 60:
        others.append(submit(model, [5], 1))
        model.step()
    assert first.is_over
    assert sum(each.is_over for each in others) > len(others) // 2
