"""A server for each family, shared by all these tests, and a way to script a model's reply."""

import re

import pytest

from deltafin.client import load
from deltafin.client.decoding import token_picker
from deltafin.client.text.formats.k3_markup import Markup
from support.homes import shared_home
from support.serving import serving


@pytest.fixture(scope="session")
def server_home(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        yield home


@pytest.fixture(scope="session")
def k3(tiny_k3, server_home):
    with serving(tiny_k3, server_home) as running:
        yield running


@pytest.fixture(scope="session")
def granite(tiny_granite, server_home):
    with serving(tiny_granite, server_home) as running:
        yield running


@pytest.fixture(params=["k3", "granite"])
def family(request):
    return request.param


@pytest.fixture
def server(family, request):
    return request.getfixturevalue(family)


@pytest.fixture(scope="session")
def library(tiny_k3, server_home):
    """The same K3 without a server, for the right answers."""
    with load(tiny_k3, home=server_home.root, draft="off", saved_state="off") as model:
        yield model


@pytest.fixture(scope="session")
def ids_of():
    """A reply in shorthand: ⟨tag⟩ and ⟨/tag⟩ for K3, and § for Granite's control token."""

    def ids(server, script):
        engine = server.engine
        if engine.chat.thinks:
            markup = Markup(engine.store.folder, engine.tokenizer)
            signs = {"⟨": markup.open, "⟨/": markup.close, "⟩": markup.sep}
        else:
            signs = {"§": engine.tokenizer.controls["<|tool_call|>"]}
        pieces = re.split("(⟨/|⟨|⟩|§)", script)
        spelled = ([signs[p]] if p in signs else engine.tokenizer.encode(p) for p in pieces)
        return [token for each in spelled for token in each] + [max(engine.stop_ids)]

    return ids


@pytest.fixture
def script(monkeypatch, ids_of):
    """The model then says this wherever a grammar lets it, and elsewhere what it likes."""
    sample = token_picker.sample

    def say(server, text):
        ids = ids_of(server, text) if isinstance(text, str) else text

        def scripted(logits, temperature, top_p, seed, place):
            if place < len(ids) and logits[ids[place]] > -1e30:
                return ids[place]
            return sample(logits, temperature, top_p, seed, place)

        monkeypatch.setattr(token_picker, "sample", scripted)
        return ids

    return say
