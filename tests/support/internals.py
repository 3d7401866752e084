"""The one place where tests reach inside a `Model`, for what no reply shows."""

from deltafin.client.engine.engine import checked_logits
from deltafin.client.engine.sweep import Pace, SequenceStep
from deltafin.client.profile import Profile


def engine_of(model):
    return model._engine


def scheduler_of(model):
    return model._scheduler


def shared_of(model):
    """Its drafter, draft lengths and saved states, which a test may replace."""
    return model._scheduler._shared


def forward(engine, ids, state, profile=None, on_routes=None):
    """A pass for one sequence, which advances `state` and gives the last row's logits."""
    step = SequenceStep(ids, state, scored=1)
    engine.run([step], profile or Profile())
    state[:] = step.state_after(len(ids))
    routes = step.routes()
    engine.store.report(routes)
    for index, layer in enumerate(routes.layers if on_routes else ()):
        on_routes(layer, routes.ids[:, index])
    return checked_logits(step)[0]


def pace(stays):
    """One that asks this function whether a step goes on."""
    made = Pace()
    made.stays = stays
    return made


def attention_of(model, layer):
    """A Kimi layer's attention block, which takes its normed input and the spans."""
    return engine_of(model).network.halves[layer]._attend._attention
