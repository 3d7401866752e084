import functools

import pytest

from support.generic_chats import SHAPES, write_generic_chat
from support.tiny_chat import Tiny


@pytest.fixture(scope="session")
def make(tmp_path_factory):
    @functools.cache
    def tiny(shape, template=None, **config):
        folder = tmp_path_factory.mktemp("chat")
        write_generic_chat(folder, SHAPES.get(shape, shape), template, **config)
        return Tiny(folder)

    return tiny
