"""Log-probabilities of given text, and the sampling options of other servers."""

import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.decoding.sampling import narrowed
from deltafin.client.engine import head
from deltafin.client.requests.guides import PenaltyGuide
from deltafin.client.requests.spec import Penalties
from support.internals import engine_of
from support.prompts import in_short_chunks, random_ids
from support.running import slots


@pytest.fixture(params=["tiny_k3", "tiny_granite"])
def folder(request):
    return request.getfixturevalue(request.param)


def scores_of(reply):
    return [each.logprob for each in reply.finish().prompt_logprobs]


def test_a_text_scores_as_it_did_when_it_was_generated(home, folder):
    with load(folder) as model:
        made = model.complete([5, 80, 113], max_new=9, temperature=1, seed=1, logprobs=2).finish()
        reply = model.score(made.output_ids, context=made.prompt_ids, logprobs=2).finish()
        assert reply.prompt_logprobs == made.logprobs
        assert (reply.output_ids, reply.finish_reason) == ([], "length")
        whole = scores_of(model.score(made.prompt_ids + made.output_ids))
        assert whole[0] is None and whole[3:] == scores_of(reply)
        assert scores_of(model.score([5])) == [None]
        with pytest.raises(DeltafinError, match="empty"):
            model.score("", context="Hi")


@pytest.mark.slow
@pytest.mark.parametrize("waiting", ["in chunks", "auto", "off", "300KB"])
def test_a_long_text_has_the_same_scores_and_only_a_block_of_logits_at_a_time(
    home, folder, monkeypatch, waiting
):
    ids, widths = random_ids(400), []
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", waiting.replace("in chunks", "auto"))
    memory = None if waiting == "in chunks" else slots(folder, 12)
    with load(folder, memory=memory, saved_state="off") as model:
        expected = scores_of(model.score(ids[1:], context=ids[:1]))
        monkeypatch.setattr(head, "BLOCK_BYTES", 4 * 37 * model.info.vocabulary)
        monkeypatch.setattr(head, "checked", lambda logits: widths.append(len(logits)) or logits)
        assert scores_of(in_short_chunks(model).score(ids))[1:] == expected
    assert max(widths) <= 38 and sum(widths) == 399


def test_texts_share_their_passes_and_their_context(home, folder, monkeypatch):
    context, passes = random_ids(100), []
    with load(folder, saved_state="off") as model:
        alone = [scores_of(model.score([n, 7], context=context)) for n in range(1, 5)]
    with load(folder) as model:
        engine = engine_of(model)

        def run(steps, *rest, real=engine.run):
            passes.append([len(step.ids) for step in steps])
            real(steps, *rest)

        monkeypatch.setattr(engine, "run", run)
        replies = [model.score([n, 7], context=context) for n in range(1, 5)]
        assert list(map(scores_of, replies)) == alone
    assert passes == [[102], [3, 3, 3]]


def test_top_k_and_min_p_keep_the_likeliest_and_their_ties():
    logits = np.log(np.array([0.05, 0.4, 0.2, 0.2, 0.15], np.float32))

    def kept(*options):
        return np.flatnonzero(np.isfinite(narrowed(logits, *options))).tolist()

    assert kept(1, 2, 0) == kept(1, 0, 0.45) == kept(1, 4, 0.45) == [1, 2, 3]
    assert kept(2, 0, 0.45) == [1, 2, 3, 4]
    assert kept(1, 99, 0) == kept(1, -1, 0) == kept(0, 1, 1) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("window", "expected"), [(None, [1, -4, 1, 2]), (2, [2, -4, 1, 2])])
def test_the_repetition_penalty_counts_the_prompt_and_the_answer_within_its_window(
    window, expected
):
    guide = PenaltyGuide(Penalties(repetition=2, window=window), [0, 1])
    guide.push(2)
    assert guide.steer(np.array([2, -2, 2, 2], np.float32)).tolist() == expected


def test_drafts_change_no_token_under_these_options(home, tiny_granite):
    options = {"temperature": 1, "seed": 3, "top_k": 3, "min_p": 0.1, "repetition_penalty": 0.2}
    replies = []
    for draft in "off", "ngram":
        with load(tiny_granite, draft=draft) as model:
            replies.append(model.complete([5, 6] * 8, max_new=60, **options).finish())
    assert replies[0].output_ids == replies[1].output_ids and replies[1].stats.drafted
