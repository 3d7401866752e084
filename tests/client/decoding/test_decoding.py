import shutil

import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.client.text.chat import ChatRequest
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_granite
from support.internals import engine_of
from support.running import Notes, catalog_of, slots, wait_until
from support.stock import stock_greedy
from support.tensors import edit_json

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_reply_ends_with_the_stop_id_which_is_not_text(home, tiny_granite, tmp_path):
    ids, _ = stock_greedy(tiny_granite, [9, 8, 7], 12)
    stop = next(token for place, token in enumerate(ids) if place > 2 and token not in ids[:place])
    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[0, stop])
    with load(folder) as model:
        reply = model.complete([9, 8, 7]).finish()
        cut = model.complete([9, 8, 7], max_new=ids.index(stop)).finish()
    assert reply.output_ids == ids[: ids.index(stop) + 1]
    assert (reply.finish_reason, cut.finish_reason) == ("stop", "length")
    assert reply.text == cut.text
    assert reply.stats.passes == len(reply.output_ids) - 1


def test_bad_requests_are_refused_before_any_work(home, tmp_path):
    with load(make_granite(tmp_path / "short", max_position_embeddings=20)) as model:
        for prompt, options, sentence in [
            ("", {}, "is empty"),
            ([1, 10**6], {}, "an id outside"),
            ([1.5], {}, "text or a list of token ids"),
            (b"Hi", {}, "text or a list of token ids"),
            ("long " * 10**7, {}, "the prompt has at least"),
            ([1] * 20, {}, "maximum context length is 20 tokens"),
            ("x", {"max_new": -1}, "whole number"),
        ]:
            with pytest.raises(DeltafinError, match=sentence):
                model.complete(prompt, **options)
        assert len(model.complete([1] * 15, max_new=None).finish().output_ids) == 5


@pytest.mark.slow
def test_replies_that_are_read_in_turn_do_not_disturb_each_other(home, tiny_k3):
    with load(tiny_k3, memory=slots(tiny_k3, 8)) as model:
        alone = [model.complete(text, max_new=6).finish().output_ids for text in ("a", "bcd")]
        replies = [model.complete(text, max_new=6) for text in ("a", "bcd")]
        list(zip(*replies, strict=False))
        assert [reply.output_ids for reply in replies] == alone
        abandoned = model.complete("a")
        next(abandoned)
        abandoned.close()
        assert abandoned.finish_reason == "interrupt"
        held = engine_of(model).store._leases.held  # The pinned spine's are kept.
        wait_until(lambda: ask_daemon(home).leases == sum(e.keep for e in list(held.values())) < 8)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 3])
def test_a_thinking_budget_closes_the_thinking_so_that_an_answer_follows(home, tiny_k3, budget):
    notes = Notes()
    with load(tiny_k3, observer=notes) as model:
        free = model.chat(HELLO, effort="low", max_new=30).finish()
        assert (free.text, len(notes.warned)) == ("", 1)
        assert "Thinking used up all 30 tokens" in notes.warned[0]
        reply = model.chat(HELLO, effort="low", max_new=30, think_budget=budget).finish()
        closing = engine_of(model).chat.parser_maker(ChatRequest(HELLO))().end_thinking()
    forced = free.output_ids[:budget] + closing
    rest, _ = stock_greedy(tiny_k3, reply.prompt_ids + forced, 30 - len(forced))
    assert reply.output_ids == forced + rest
    assert free.reasoning.startswith(reply.reasoning.rstrip("\ufffd"))
    assert reply.text
    assert len(notes.warned) == 1


@pytest.mark.parametrize("count", [2, 12, 60])
def test_a_pass_reads_no_unit_twice_and_not_the_whole_embedding(home, tiny_k3, count):
    catalog = catalog_of(tiny_k3)
    with load(tiny_k3, memory=slots(tiny_k3, count)) as model:
        store, taken = engine_of(model).store, []
        finish = store.finish

        def recording(leases):
            taken.extend(lease.unit for lease in leases if not lease.goes_on)
            finish(leases)

        store.finish = recording
        before = ask_daemon(home).units_read["drive"]
        model.complete(list(range(64)), max_new=1).finish()
        read = ask_daemon(home).units_read["drive"] - before
    assert len(taken) == len(set(taken))
    assert {u for u in taken if catalog.kinds[u] is Kind.MATRIX} == {*catalog.of_kind(Kind.MATRIX)}
    assert sum(catalog.kinds[u] is Kind.LOOKUP for u in taken) < len(catalog.of_kind(Kind.LOOKUP))
    # Beyond those, only the start of the next pass, which is read ahead.
    assert len(taken) <= read <= len(taken) + count // 3


@pytest.mark.slow
def test_a_model_that_is_all_kept_still_hears_warnings_and_outlives_its_daemon(home, tiny_granite):
    notes = Notes()
    with load(tiny_granite, observer=notes, draft="off", saved_state=False) as model:

        def answer():
            return model.complete([1, 2, 3], max_new=5).finish()

        first, warm = answer(), answer()
        assert warm.stats.bytes["drive"] == 0
        assert warm.stats.bytes["memory"] == sum(first.stats.bytes.values())
        engine_of(model).store._notes.append("A drive is slow.")
        assert answer().output_ids == first.output_ids
        assert notes.warned == ["A drive is slow."]
        stop_daemon(home)
        wait_until(lambda: engine_of(model).store._link is None)
        again = answer()
    assert again.output_ids == first.output_ids
    assert again.stats.bytes["drive"] > 0


def test_the_profile_accounts_for_the_time_and_the_bytes(home, tiny_k3):
    with load(tiny_k3, memory=slots(tiny_k3, 2)) as model:
        reply = model.complete("abc", max_new=4).finish()
    catalog, decode = catalog_of(tiny_k3), reply.profile["decode"]
    assert 0 < 3 * sum(phase["seconds"] for phase in decode.values()) <= reply.stats.decode_s
    assert min(decode[name]["seconds"] for name in ("attention", "engine overhead")) > 0
    used = sum(decode[name]["bytes"] for name in ("attention", "experts", "head"))
    assert used == catalog.bytes_of(Kind.MATRIX) + decode["waiting for experts"]["bytes"]
    assert decode["waiting for spine"]["bytes"] >= catalog.bytes_of(Kind.MATRIX)
