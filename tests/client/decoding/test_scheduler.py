import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client import DeltafinError
from deltafin.client.drafts.ngram import NgramDrafter
from deltafin.client.profile import Phase
from deltafin.client.requests.openai_fields import text_spec
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError, StoreError
from support.drafting import Eager
from support.internals import engine_of, scheduler_of, shared_of

PROMPTS = [*range(40, 70)], [5], [7, 7, 7, 7], [200, 9]


def submit(model, prompt, max_new=4, on_news=lambda: None):
    return model.submit(model.prepare(text_spec(prompt, max_new=max_new)), on_news)


def alone(model, prompt, max_new=4, **options):
    return model.complete(prompt, max_new=max_new, **options).finish().output_ids


def drain(model):
    passes = 0
    while model.step():
        passes += 1
    return passes


def at_layer(monkeypatch, model, layer, action):
    """Has `action(spans)` called at the start of that layer. Gives the layers that were entered."""
    network, entered = engine_of(model).network, []

    def watched(number, stream, spans, compute=network.layer):
        entered.append(number)
        if number == layer:
            action(spans)
        return compute(number, stream, spans)

    monkeypatch.setitem(vars(network), "layer", watched)
    return entered


@pytest.mark.parametrize("fixture", ["tiny_k3", "tiny_granite"])
def test_replies_join_and_leave_shared_passes_and_get_their_own_tokens(plain, fixture):
    model = plain(fixture)
    cases = [(ids, 3 + 2 * n, {"temperature": n % 2, "seed": 4}) for n, ids in enumerate(PROMPTS)]
    expected = [alone(model, ids, count, **options) for ids, count, options in cases]
    shared_of(model).drafter, shared_of(model).lengths = NgramDrafter(), Eager()
    replies = []
    for ids, count, options in cases:
        replies.append(model.complete(ids, max_new=count, **options))
        next(replies[-1])
    assert replies[0].finish_reason == "length"
    assert [reply.finish().output_ids for reply in replies] == expected


def test_the_spine_is_read_once_for_all_and_a_dropped_reply_takes_no_part(plain):
    model = plain()
    model.complete([1], max_new=500)
    generations = [submit(model, prompt) for prompt in PROMPTS]
    assert drain(model) == 4
    spine = engine_of(model).store.catalog.bytes_of(Kind.MATRIX)
    one = model.complete([5], max_new=4).finish()._answer.profiles["decode"].bytes
    four = generations[0].answer.profiles["decode"].bytes
    assert 0 < four[Phase.ATTENTION] == one[Phase.ATTENTION] < 3 * spine
    model.limit_parallel(2)
    generations = [submit(model, prompt) for prompt in PROMPTS]
    assert drain(model) == 8


def test_other_threads_submit_while_one_generates(plain):
    model = plain("tiny_granite")
    expected = [alone(model, prompt) for prompt in PROMPTS] * 5

    def client(prompt):
        news = threading.Semaphore(0)
        generation = submit(model, prompt, on_news=news.release)
        while not generation.is_over:
            assert news.acquire(timeout=60)
        return generation.answer.output_ids

    with ThreadPoolExecutor(12) as clients:
        answers = [clients.submit(client, prompt) for prompt in PROMPTS * 5]
        while not all(answer.done() for answer in answers):
            model.step(wait_s=0.02)
    assert [answer.result() for answer in answers] == expected


def test_a_request_parked_within_its_prompt_computes_no_layer_twice(plain, monkeypatch):
    model = plain()
    expected = [alone(model, prompt) for prompt in PROMPTS[:2]]
    generation = submit(model, PROMPTS[0])
    with monkeypatch.context() as patch:
        entered = at_layer(patch, model, 1, lambda _: generation.park())
        assert (drain(model), entered, generation.is_over) == (1, [0, 1], False)
    assert alone(model, PROMPTS[1]) == expected[1]
    assert generation.claim.size and not generation.answer.output_ids
    entered = at_layer(monkeypatch, model, None, None)
    generation.resume()
    model.step()
    assert entered == [*range(2, engine_of(model).network.layers)]
    drain(model)
    assert (generation.answer.output_ids, generation.claim.size) == (expected[0], 0)


def test_a_cancelled_request_leaves_within_a_layer_and_the_others_go_on(plain, monkeypatch):
    model, widths = plain(), []
    expected = alone(model, PROMPTS[1])
    gone, other = submit(model, PROMPTS[0]), submit(model, PROMPTS[1])
    at_layer(monkeypatch, model, 1, lambda _: gone.cancel())
    at_layer(monkeypatch, model, 2, lambda spans: widths.append(len(spans)))
    drain(model)
    assert (gone.answer.finish_reason, gone.answer.output_ids) == ("interrupt", [])
    assert (other.answer.output_ids, widths) == (expected, [1] * 4)


def test_each_requests_exception_ends_that_request_alone(plain, monkeypatch):
    model = plain()
    expected = alone(model, PROMPTS[1])

    def fail_for_the_long_prompt(spans):
        if any(span.rows.stop - span.rows.start == 30 for span in spans):
            raise StoreError("An expert is missing.")

    at_layer(monkeypatch, model, 2, fail_for_the_long_prompt)
    unreadable, sound, unparsable = (submit(model, prompt) for prompt in PROMPTS[:3])
    unheard = submit(model, PROMPTS[3], on_news=lambda: [][0])
    unparsable._picker._parser.push = lambda _: 1 / 0
    drain(model)
    errors = [type(generation.answer.error) for generation in (unreadable, unparsable, unheard)]
    assert errors == [StoreError, ZeroDivisionError, IndexError]
    assert (sound.answer.output_ids, sound.answer.error) == (expected, None)


def test_ctrl_c_ends_the_reply_that_is_read_and_no_other(plain, monkeypatch):
    model = plain()
    expected = alone(model, PROMPTS[1])
    read, other = (model.complete(prompt, max_new=4) for prompt in PROMPTS[:2])
    next(read)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_layer(patch, model, 2, interrupt)
        read.finish()
    assert (read.finish_reason, other.finish().output_ids) == ("interrupt", expected)


def test_a_request_waits_for_memory_that_another_holds(plain, monkeypatch):
    model = plain("tiny_granite")
    expected, memory_plan = alone(model, [5]), engine_of(model).memory_plan
    first = submit(model, [5])
    scheduler_of(model).admit()
    room, declare = int(1.5 * first.claim.size), memory_plan._declare

    def within_room(working, growth):
        if working > room:
            raise BudgetError("It is full.")
        return declare(working, growth)

    for name, value in {"_declare": within_room, "_working": room, "_least": room}.items():
        monkeypatch.setattr(memory_plan, name, value)
    second = submit(model, [5])
    assert drain(model) == 8
    assert first.answer.output_ids == second.answer.output_ids == expected
    with pytest.raises(DeltafinError, match="no room for a prompt of 400 tokens"):
        model.complete([5] * 400)
