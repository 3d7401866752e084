"""Long prompts on tiny models, whose chunks are made short to match."""

import random

from deltafin.client.decoding.generation import Generation
from deltafin.client.requests.openai_fields import text_spec
from support.internals import engine_of, scheduler_of

CHUNK = 24


def random_ids(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(1, 250) for _ in range(count)]


def in_short_chunks(model, rows=CHUNK):
    engine_of(model).backend.most_rows = rows
    return model


def submit(model, prompt, max_new=3, **options):
    return model.submit(model.prepare(text_spec(prompt, max_new=max_new, **options)), lambda: None)


def drain(model):
    while model.step():
        pass


def after_layers(monkeypatch, model, action):
    """Has `action(generation)` called whenever a prompt is through a layer and its checkpoint."""

    def note_layer(generation, seconds, real=Generation.note_layer):
        real(generation, seconds)
        if generation in scheduler_of(model)._generations:
            action(generation)

    monkeypatch.setattr(Generation, "note_layer", note_layer)
