"""The next layer's experts are foretold, and a long prompt's are read, while this one computes."""

import numpy as np

from deltafin.client import load
from deltafin.client.blocks.lookahead import FIRST_TRIALS, TRIAL_EVERY, Lookahead
from deltafin.daemon.protocol import Urgency
from support.internals import engine_of
from support.prompts import in_short_chunks, random_ids
from support.running import slots, trace


def test_the_preview_that_is_right_more_often_leads_and_the_other_is_seldom_computed():
    guesses = {"poor": np.array([[0, 9]]), "good": np.array([[1, 0]])}
    lookahead, computed = Lookahead(list(guesses)), []
    for _ in range(10 * TRIAL_EVERY):
        computed += (due := lookahead.due())
        if len(due) > 1:
            lookahead.tried = [guesses[name] for name in due]
            lookahead.judge(np.array([[0, 1]]))
    assert due[0] == "good"
    assert computed.count("poor") == FIRST_TRIALS + 10


def test_k3_tries_a_layers_own_mix_except_where_a_block_starts(home, tiny_k3):
    with load(tiny_k3, memory=slots(tiny_k3, 6)) as model:
        trace(model, [5, 80, 113], 12)
        routers = engine_of(model).runtime.routing._routers
    recalls = {each.layer: each.lookahead.recalls for each in routers if each.lookahead}
    assert {layer: len(each) for layer, each in recalls.items()} == {2: 1, 3: 2, 4: 1}
    assert min(recalls[3]) > 0


def test_a_long_prompt_asks_for_the_next_layers_experts_before_it_computes_this_ones(
    home, tiny_k3, monkeypatch
):
    with load(tiny_k3, memory=slots(tiny_k3, 12), saved_state="off") as model:
        engine, events = engine_of(in_short_chunks(model)), []
        store, layers = engine.store, engine.store.catalog.layers

        def announce(units, urgency, real=store.announce):
            if urgency is Urgency.SOON:
                events.extend(("read", layers[unit]) for unit in units)
            real(units, urgency)

        def outputs(layer, *arguments, real=engine.runtime.local.expert_outputs):
            events.append(("compute", layer))
            return real(layer, *arguments)

        monkeypatch.setattr(store, "announce", announce)
        monkeypatch.setattr(engine.runtime.local, "expert_outputs", outputs)
        model.complete(random_ids(400), max_new=1).finish()
        assert not store._leases.needed
    assert all(events.index(("read", n + 1)) < events.index(("compute", n)) for n in (1, 2, 3))
