"""Checks that a model goes on from the state that it saved on the disk."""

import dataclasses

from deltafin.client.saved.states import open_saved
from deltafin.tiers.home import Home
from support.internals import engine_of, shared_of


def assert_goes_on_from_disk(model, prompt, ids, folder, monkeypatch):
    """`ids` is the prompt's right answer, which is made in two parts with a gap between them."""
    shared, store, count = shared_of(model), engine_of(model).store, len(ids) // 2
    settings = dataclasses.replace(store.settings, home=Home(folder), saved_state=None)
    monkeypatch.setattr(store, "settings", settings)
    for done in (0, count + 1):
        monkeypatch.setattr(shared, "saved", open_saved(engine_of(model), None))
        reply = model.complete(prompt + ids[:done], max_new=count).finish()
        shared.saved.close()
        assert reply.output_ids == ids[done : done + count]
    assert reply.stats.cached_tokens >= len(prompt)
