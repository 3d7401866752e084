"""The library's public names."""

import tomllib
from pathlib import Path

from deltafin import client
from support.serving import user


def test_dir_lists_the_public_names_and_nothing_else():
    assert dir(client) == sorted([*client.__all__, "__version__"])
    assert [getattr(client, name).__name__ for name in client.__all__] == client.__all__


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert client.__version__ == project["project"]["version"]


def test_what_a_reply_holds_is_of_exported_types(plain):
    tools = [{"name": "f", "strict": True}]
    options = {"tools": tools, "tool_choice": "required", "logprobs": 1, "routes": True}
    reply = plain("tiny_granite").chat(user("Hi"), max_new=60, **options)
    assert type(next(reply)) is client.Piece and type(reply.finish()) is client.Reply
    held = (
        reply.stats,
        reply.logprobs[0],
        reply.logprobs[0].top[0],
        reply.tool_calls[0],
        reply.routes,
    )
    kinds = [client.Stats, client.Logprob, client.Candidate, client.ToolCall, client.Routes]
    assert list(map(type, held)) == kinds
