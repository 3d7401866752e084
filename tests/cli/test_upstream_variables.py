"""Each variable of upstream Deltafin, as upstream spells it, has its effect on a real command.

The server's tests have K3_SERVER_MAX_TOKENS, and those of importing DELTAFIN_ROOT.
"""

import json

import pytest
from typer.testing import CliRunner

from deltafin.cli.deltafin import app
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.client.drafts.length import DraftLength
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from support.drafting import Eager
from support.running import slots

pytestmark = pytest.mark.slow


def deltafin(*arguments, **variables):
    """The JSON, and what was said beside it."""
    arguments = [*map(str, arguments), "--json"]
    result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), " ".join(result.stderr.split())


def complete(model, *flags, **variables):
    return deltafin("complete", "Hello", "--model", model, "--max-new", 8, *flags, **variables)


def test_ram_gb_sizes_the_cache_and_zero_leaves_it_automatic(home, tiny_granite):
    for text, size in (("0.05", 50_000_000), ("0", None)):
        stop_daemon(home)
        complete(tiny_granite, K3_RAM_GB=text)
        assert ask_daemon(home).memory_setting == size


def test_dev_chooses_the_back_end_and_profile_shows_it(home, tiny_granite):
    for device, backend in (("cpu", "native"), ("mps", "mlx"), ("cuda:0", "mlx")):
        answer, _ = complete(tiny_granite, K3_DEV=device, K3_PROFILE="1")
        assert answer["machine"]["back end"].startswith(backend)
        assert answer["profile"]["decode"]["experts"]["bytes"]
    assert "profile" not in complete(tiny_granite, K3_PROFILE="0")[0]


def test_spine_chooses_the_weights(home, tiny_granite):
    deltafin("setup", tiny_granite, K3_SPINE="int8")
    for word, spine in (("int8", "int8"), ("bf16", "original"), ("auto", "int8")):
        assert complete(tiny_granite, "--profile", K3_SPINE=word)[0]["machine"]["spine"] == spine


def test_spec_turns_drafts_off(home, tiny_granite, monkeypatch):
    monkeypatch.setattr(DraftLength, "draft", Eager.draft)  # Else one slow draft could be the last.
    # A random model soon repeats itself.
    drafted = {
        word: complete(tiny_granite, "--max-new", 80, K3_SPEC=word)[0]["stats"]["drafted"]
        for word in "01"
    }
    assert drafted["0"] == 0 < drafted["1"]


def test_prefetch_turns_guesses_off(home, tiny_granite):
    for word in "01":
        complete(tiny_granite, "--memory", slots(tiny_granite, 12), K3_PREFETCH=word)
        (model,) = ask_daemon(home).models
        assert bool(model.precision["lookahead"]) == (word == "1")


def test_trace_writes_upstreams_records_where_its_path_says(home, tiny_granite, tmp_path):
    usual = home.traces / "router_trace.jsonl"
    for word in ("off", "no"):
        complete(tiny_granite, K3_TRACE=word)
    assert not usual.exists()
    for word, path in (("yes", ""), ("buffered", tmp_path / "a"), ("sync", tmp_path / "b")):
        complete(tiny_granite, K3_TRACE=word, K3_TRACE_PATH=str(path))
        first = json.loads((path or usual).read_text().splitlines()[0])
        assert first.keys() >= {"step", "layer", "ids", "w"}


def test_hf_host_and_path_name_a_mirror_of_k3(hub, empty_hub, tiny_k3):
    hub.publish("mirror/k3", tiny_k3, REVISIONS[ALIASES["kimi-k3"]])
    mirror = {"K3_HF_HOST": hub.url, "K3_HF_PATH": "/mirror/k3/resolve/main/"}
    answer, _ = complete("kimi-k3", HF_ENDPOINT=empty_hub.url, **mirror)
    assert answer["stats"]["bytes"]["remote"]
    assert answer["output_ids"] == complete(tiny_k3)[0]["output_ids"]


def test_reasoning_effort_reaches_k3s_prompt(home, tiny_k3):
    for word in ("low", "high", "max"):
        answer, _ = deltafin(
            "chat", "Hi", "--model", tiny_k3, "--max-new", 1, K3_REASONING_EFFORT=word
        )
        prompt = "".join(map(load_tokenizer(tiny_k3).stream().push, answer["prompt_ids"]))
        assert f"`thinking_effort={word}`" in prompt


@pytest.mark.parametrize("command", [("complete", "Hello", "--max-new", 1, "--model"), ("setup",)])
def test_any_other_gets_one_warning(home, tiny_granite, command):
    _, said = deltafin(*command, tiny_granite, K3_EXPERT_PIN_GB="3")
    assert said.count("K3_EXPERT_PIN_GB is not a setting, and has no effect") == 1
