"""Images in a pool."""

import json

import pytest

from support.image_chats import LARGE, ask, batch_line, user
from support.running import command


@pytest.mark.slow
def test_a_pool_sees_an_image_as_one_host_does(plain, seeing, hosts, tmp_path):
    given, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text(batch_line(LARGE))
    hosts(2).run_directly(*command("deltafin", "batch", given, out, "--model", seeing))
    found = json.loads(out.read_text())["logprobs"][0]["logprob"]
    assert found == ask(plain("seeing"), user(LARGE)).logprobs[0].logprob
