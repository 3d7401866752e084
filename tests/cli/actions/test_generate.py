"""Continuing a chat, batches and forgetting. Only a kill needs a process of its own."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from deltafin.cli.deltafin import app
from deltafin.client import DeltafinError, load
from deltafin.client.conversations.history import History
from deltafin.client.engine.engine import Engine
from support.checkpoints import make_granite

SYSTEM = {"role": "system", "content": "Be brief."}
DIES_MIDWAY = """
import os, signal
from deltafin.cli.deltafin import main
from deltafin.client.batch.results import Results

def add_or_die(results, *arguments, add=Results.add):
    if len(results.errors) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    add(results, *arguments)

Results.add = add_or_die
main()
"""


def deltafin(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("passes", [0, 3], ids=["in the prompt", "in the answer"])
def test_continue_finishes_an_interrupted_sample(home, tiny_granite, monkeypatch, passes):
    left = [None] * passes

    def interrupted(*args, run=Engine.run):
        if not left:
            raise KeyboardInterrupt
        left.pop(), run(*args)

    question = "chat", "Why?", "--system", SYSTEM["content"], "--model", tiny_granite
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "run", interrupted)
        cut = deltafin(*question, "--max-new", 9, "--temperature", 2, "--draft", "off", code=130)
    assert (cut["finish_reason"], len(cut["output_ids"])) == ("interrupt", passes)
    whole = deltafin("chat", "--continue")
    assert whole["stats"]["cached_tokens"] == (len(cut["prompt_ids"]) if passes else 0)
    unbroken = deltafin(*question, "--max-new", 9, "--temperature", 2, "--seed", cut["seed"])
    assert (whole["output_ids"], whole["text"]) == (unbroken["output_ids"], unbroken["text"])


@pytest.mark.slow
def test_continue_adds_a_turn_until_all_is_forgotten(home, tiny_granite, monkeypatch):
    arguments = "--system", SYSTEM["content"], "--model", tiny_granite, "--max-new", 2
    deltafin("chat", "One", *arguments)
    first = deltafin("chat", "--continue", "--max-new", 2)
    second = deltafin("chat", "--continue", "Two", "--max-new", 1, "--logprobs", 2)
    assert (len(first["output_ids"]), len(second["logprobs"][0]["top"])) == (4, 2)
    assert second["stats"]["cached_tokens"] >= len(first["prompt_ids"])
    turns = [("user", "One"), ("assistant", first["text"]), ("user", "Two")]
    with load(tiny_granite) as model:
        messages = [SYSTEM, *({"role": role, "content": text} for role, text in turns)]
        assert second["prompt_ids"] == model.chat(messages).prompt_ids
    assert deltafin("forget")["bytes"] > 0
    with pytest.raises(DeltafinError, match="no conversation to continue"):
        deltafin("chat", "--continue", "Three")
    monkeypatch.setenv("DELTAFIN_SAVED_STATE", "off")
    deltafin("chat", "One", *arguments)
    assert not any(home.states.iterdir())


@pytest.mark.slow
def test_continue_keeps_its_options_but_no_token_of_a_replaced_model(home, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    options = "--temperature", 2, "--seed", 5, "--max-new", 4
    old = deltafin("chat", "One", "--model", folder, "--spine", "original", *options)
    before = set(home.states.glob("*.state"))
    make_granite(folder, seed=1)
    new = deltafin("chat", "--continue", "--max-new", 4)
    assert before and not before & set(home.states.iterdir())
    other = deltafin("chat", "--continue", "--model", tiny_granite, "--max-new", 4)
    assert other["output_ids"] == old["output_ids"] != new["output_ids"]
    assert History(home).all()[0].terms.spine == "original"
    assert new["output_ids"] == deltafin("chat", "One", "--model", folder, *options)["output_ids"]


@pytest.mark.slow
def test_remove_deletes_only_that_models_states(home, tiny_granite, tiny_k3):
    deltafin("complete", "One", "--model", tiny_k3, "--max-new", 1)
    kept = set(home.states.iterdir())
    deltafin("complete", "One", "--model", tiny_granite, "--max-new", 1)
    assert set(home.states.iterdir()) > kept != set()
    assert CliRunner().invoke(app, ["remove", str(tiny_granite), "--yes"]).exit_code == 0
    assert set(home.states.iterdir()) == kept


@pytest.mark.slow
def test_a_killed_batch_ends_with_one_result_for_each_line(home, tiny_granite, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests = [json.dumps({"id": n, "prompt": [n + 9], "max_new": 1 + 4 * n}) for n in range(8)]
    source.write_text("\n".join([*requests, "{oops"]))
    arguments = "batch", source, target, "--model", tiny_granite, "--parallel", 3
    killed = subprocess.run([sys.executable, "-c", DIES_MIDWAY, *map(str, arguments)], timeout=120)
    assert (killed.returncode, target.read_text().count("\n")) == (-signal.SIGKILL, 3)
    counts = deltafin(*arguments, code=1)
    assert [counts[name] for name in ("answered", "refused", "left")] == [8, 1, 0]
    text = target.read_text()
    *answers, bad = sorted(map(json.loads, text.splitlines()), key=lambda each: each["line"])
    assert "not JSON" in bad["error"]
    with load(tiny_granite) as model:
        replies = [model.complete([n + 9], max_new=1 + 4 * n) for n in range(8)]
        expected = [(n, reply.finish().output_ids) for n, reply in enumerate(replies)]
    assert [(each["id"], each["output_ids"]) for each in answers] == expected
    source.write_text("\n".join(reversed(requests)))
    assert (deltafin(*arguments)["tokens"], target.read_text()) == (0, text)
    with pytest.raises(DeltafinError, match="itself"):
        deltafin("batch", source, source)
