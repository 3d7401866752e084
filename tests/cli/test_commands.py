"""The `deltafin` command, run as a user runs it."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.daemon.models import opener, usability
from deltafin.daemon.protocol import Open
from deltafin.tiers.errors import ModelError
from deltafin.tiers.names.origin import ALIASES
from support.running import catalog_of, command, run, run_json, started, wait_until
from support.stock import stock_greedy


@pytest.mark.slow
def test_chat_fetches_only_what_it_uses_and_then_needs_no_network(home, hub, tiny_granite):
    hub.publish(ALIASES["granite"], tiny_granite)
    question = "chat", "--system", "Be brief.", "--max-new", 5
    first = run("deltafin", *question, "--json", "Why?")
    said = [line for line in first.stderr.splitlines() if "warning" not in line]
    assert [said[line].split(":")[0] for line in (0, 2, 3)] == ["Model", "Back end", "Memory"]
    assert "`deltafin setup granite --full` finishes the install: " in said[1]
    assert said[1].endswith("about 1 s at an assumed 100 Mbit/s.")
    assert "downloading" in first.stderr
    answer = json.loads(first.stdout)
    assert answer["output_ids"] == stock_greedy(tiny_granite, answer["prompt_ids"], 5)[0]
    assert (answer["finish_reason"], answer["reasoning"]) == ("length", "")
    assert (answer["stats"]["passes"], answer["stats"]["cached_tokens"]) == (4, 0)
    assert answer["stats"]["bytes"]["remote"] > 0
    assert all(r.range for r in hub.requests if r.method == "GET" and "safetensors" in r.path[-11:])

    hub.stop()
    stop_daemon(home)
    status = run_json("deltafin", "status")
    (model,) = status["models"]
    assert (status["daemon"], model["name"]) == (None, "granite")
    expert = catalog_of(tiny_granite).sizes[-1]
    assert model["experts_local"] * expert == answer["stats"]["bytes"]["remote"]
    assert model["bytes_missing"] == (model["experts_total"] - model["experts_local"]) * expert

    piped = run("deltafin", *question, input="\ufeffWhy?\r\n".encode(), text=False)
    assert piped.stdout.decode() == answer["text"].removesuffix("\n") + "\n"
    assert "0 clients" in run("deltafin", "status").stdout


@pytest.mark.slow
def test_reasoning_stays_apart_from_the_answer_and_the_profile_is_a_table(home, tiny_k3):
    arguments = "chat", "Hi", "--model", tiny_k3, "--effort", "low", "--think-budget", 4
    arguments += "--max-new", 30, "--profile"
    answer = run_json("deltafin", *arguments)
    assert answer["reasoning"] and answer["text"]
    assert set(answer["profile"]) == {"prefill", "decode"}
    shown = run("deltafin", *arguments, "--memory", "1GB", input=b"A text", text=False)
    errors = shown.stderr.decode()
    assert shown.stdout.decode() == answer["text"].removesuffix("\n") + "\n"
    assert answer["reasoning"] in errors
    assert "| waiting for spine " in errors
    assert "Standard input is not read" in errors
    assert "- processor: " in errors
    assert "automatic memory, which holds in place of 1 GB" in errors


def _sentence(*arguments):
    result = run("deltafin", "complete", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    (sentence,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.stderr.endswith(f"{sentence}\n")
    return sentence


@pytest.mark.slow
def test_expected_failures_are_one_sentence(home, hub, tiny_granite, tmp_path):
    assert "'./nowhere' was not found" in _sentence("Hi", "--model", "./nowhere")
    assert "nobody/nothing was not found" in _sentence("Hi", "--model", "nobody/nothing")
    assert "--memory: 'lots' is not a size" in _sentence("Hi", "--memory", "lots")
    assert "--backend: 'tpu' is not one of" in _sentence("Hi", "--backend", "tpu")
    assert "prompt is empty" in _sentence()
    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 50_000)
    hub.publish("test/cut", folder)
    assert "is truncated" in _sentence("Hi", "--model", folder)
    assert "is truncated" in _sentence("Hi", "--model", "test/cut")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    assert "is a dense model (gpt2)" in _sentence("Hi", "--model", folder)
    hub.stop()
    assert "check the network connection" in _sentence("Hi")
    assert run_json("deltafin", "status")["models"] == []


@pytest.mark.slow
def test_a_budget_too_small_names_one_that_works_at_once(home, tiny_granite):
    sentence = _sentence("Hi", "--model", tiny_granite, "--memory", "1KB")
    assert "1 KB is too small for one step" in sentence
    enough = sentence.split("--memory ")[1].split()[0]
    arguments = "complete", "Hi", "--model", tiny_granite, "--max-new", 2, "--memory", enough
    assert len(run_json("deltafin", *arguments)["output_ids"]) == 2


def test_a_large_model_is_not_fetched_unasked(home, hub, tiny_k3, monkeypatch):
    monkeypatch.setattr(usability, "LARGEST_UNASKED_DOWNLOAD", 1000)
    hub.publish("test/k3", tiny_k3)
    with pytest.raises(
        ModelError, match=r"test/k3 is [\d.]+ MB, too much .* `deltafin setup test/k3`"
    ):
        opener.Opener(home).open(Open("test/k3", hub.url), lambda done, total: None, "use")
    assert not home.models.exists()


def _is_clean(home):
    report = ask_daemon(home)
    return (report.clients, report.leases) == (0, 0)


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_printed_and_leaves_the_daemon_clean(home, tiny_k3):
    arguments = command("deltafin", "complete", "Hi", "--model", tiny_k3, "--max-new", 10**5)
    with started(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as client:
        first = client.stdout.read(1)
        client.send_signal(signal.SIGINT)
        rest, errors = client.communicate(timeout=30)
    assert client.returncode == 130
    assert first and (first + rest).endswith(b"\n")
    assert b"interrupted" in errors.splitlines()[-1]
    assert _is_clean(home)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_download(home, hub, tiny_granite):
    hub.publish("test/slow", tiny_granite)
    hub.delay = 600
    arguments = command("deltafin", "chat", "Hi", "--model", "test/slow", "--json")
    with started(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        wait_until(lambda: any(request.range for request in hub.requests))
        client.send_signal(signal.SIGINT)
        output, errors = client.communicate(timeout=20)
    assert (client.returncode, errors) == (130, b"")
    assert json.loads(output)["finish_reason"] == "interrupt"
    assert _is_clean(home)


@pytest.mark.slow
def test_a_closed_pipe_ends_the_answer_quietly(home, tiny_k3):
    arguments = command("deltafin", "complete", "Hi", "--model", tiny_k3, "--max-new", 10**5)
    with started(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        client.stdout.read(1)
        client.stdout.close()
        errors = client.stderr.read().decode()
    assert errors.splitlines()[-1].startswith("Memory: ")
