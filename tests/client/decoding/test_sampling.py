import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.client import DeltafinError
from deltafin.client.decoding.sampling import sample
from deltafin.client.decoding.stop_strings import StopStrings
from support.stock import stock_greedy

PROMPT = [5, 80, 113]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 1, np.array([1, 16, 4, 9]) / 30),
        (1, 0.65, [0, 4 / 7, 0, 3 / 7]),
        (1, 0, [0, 1, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_temperature_and_top_p_say(temperature, top_p, expected):
    logits = np.log([0.1, 0.4, 0.2, 0.3]).astype(np.float32)
    tokens = [sample(logits, temperature, top_p, n // 50, n % 50) for n in range(3000)]
    shares, expected = np.bincount(tokens, minlength=4) / 3000, np.array(expected)
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 3000)).all()


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_a_text_ends_before_its_first_stop_string_however_it_is_cut(parts, stops):
    whole, cutter = "".join(parts), StopStrings(stops)
    got = "".join(map(cutter.push, parts)) + cutter.push("", is_last=True)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            longest = max(ending, key=len)
            assert (got, cutter.reached) == (whole[: end - len(longest)], longest)
            return
    assert (got, cutter.reached) == (whole, None)


def test_a_stop_string_ends_a_reply_and_is_in_no_piece(plain):
    model = plain("tiny_granite")
    whole = model.complete(PROMPT, max_new=12).finish()
    stop = whole.text[4:7]
    reply = model.complete(PROMPT, max_new=12, stop=[stop, "never said"])
    assert "".join(piece.text for piece in reply) == reply.text == whole.text.partition(stop)[0]
    assert reply.finish_reason == "stop"
    assert len(reply.output_ids) < 12
    held = model.complete(PROMPT, max_new=12, stop=whole.text[-2:] + "never said").finish()
    assert (held.text, held.finish_reason) == (whole.text, "length")


def test_log_probabilities_are_the_models_own(plain, tiny_granite):
    ids, logits = stock_greedy(tiny_granite, PROMPT, 3)
    expected = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    reply = plain("tiny_granite").complete(PROMPT, max_new=3, logprobs=4, temperature=1e-4)
    assert [piece.logprob for piece in reply if piece.logprob] == reply.logprobs
    for token, row, got in zip(ids, expected, reply.logprobs, strict=True):
        assert (got.id, got.logprob) == (token, pytest.approx(row[token], abs=1e-3))
        assert [each.id for each in got.top] == list(np.argsort(-row)[:4])
        assert [each.logprob for each in got.top] == pytest.approx(-np.sort(-row)[:4], abs=1e-3)


def test_a_seed_repeats_a_sample_and_resumes_it(plain):
    model = plain("tiny_granite")

    def ask(**options):
        return model.complete(PROMPT, max_new=8, temperature=2, **options).finish()

    first = ask()
    assert ask(seed=first.seed).output_ids == first.output_ids
    resumed = ask(seed=first.seed, resume=first.output_ids[:5])
    assert (resumed.output_ids, resumed.text) == (first.output_ids, first.text)
    assert ask(seed=1).output_ids != ask(seed=-1).output_ids


def test_resumed_thinking_stands_under_a_lower_budget(plain):
    model = plain()

    def ask(**options):
        options = {"max_new": 20, "effort": "low"} | options
        return model.chat([{"role": "user", "content": "Hi"}], **options).finish()

    whole = ask(think_budget=6)
    assert whole.text
    for cut, budget in [(6, 0), (6, 2), (3, 6), (8, 6), (8, 0), (11, 6), (18, 2)]:
        resumed = ask(think_budget=budget, resume=whole.output_ids[:cut])
        assert (resumed.output_ids, resumed.reasoning) == (whole.output_ids, whole.reasoning)


def test_bad_options_are_refused_and_idle_ones_named(plain):
    model = plain("tiny_granite")
    for name, values in {
        "temperature": [-1, float("nan"), float("inf"), "1", None],
        "top_p": [1.1, True],
        "seed": [1.5],
        "stop": ["", [""], [1], 3],
        "logprobs": [21, -1],
        "resume": ["text", [10**6]],
    }.items():
        for value in values:
            with pytest.raises(DeltafinError, match=name):
                model.complete(PROMPT, **{name: value})
    model.complete(PROMPT, top_p=0.5)
    assert "have no effect" in model.observer.warned[0]
