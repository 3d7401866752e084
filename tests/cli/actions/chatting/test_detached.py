"""Answers that outlive their command, their terminal and their process."""

import json
import os
import pty
import signal
import subprocess

import psutil
import pytest

from deltafin.client import load, status
from deltafin.client.control.launch import stop_daemon
from deltafin.client.conversations.history import History
from support.running import command, run, run_json, started, wait_until
from support.serving import user

pytestmark = pytest.mark.slow

TOKENS = 150
SAMPLE = "--temperature", 2, "--seed", 5, "--max-new", TOKENS, "--draft", "off"
# Each pass waits for a line on a named pipe, until the test closes that.
GATED = """
import os
if "GATE" in os.environ and "chat" in open("/proc/self/cmdline").read().split("\\0"):
    from deltafin.client.decoding.scheduler import Scheduler
    gate = []
    def gated(*arguments, run=Scheduler._pass):
        gate[:] = gate or [open(os.environ["GATE"])]
        gate[0].readline()
        run(*arguments)
    Scheduler._pass = gated
"""


@pytest.fixture
def gate(home, tmp_path, monkeypatch):
    """Lets that many passes through, or with None all further ones."""
    (tmp_path / "sitecustomize.py").write_text(GATED)
    os.mkfifo(tmp_path / "gate")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("GATE", str(tmp_path / "gate"))
    with (tmp_path / "gate").open("r+b", buffering=0) as pipe:

        def let(passes):
            if passes is None:
                monkeypatch.delenv("GATE", raising=False)
            pipe.write(b"\n" * (passes or 10 * TOKENS))

        yield let
        let(None)


@pytest.fixture
def whole(home, tiny_granite):
    with load(tiny_granite, saved_state=0) as model:
        reply = model.chat(user("Why?"), temperature=2, seed=5, max_new=TOKENS).finish()
    assert len(reply.output_ids) > 10
    return reply


def stored_tokens(home):
    found = History(home).find("work")
    return found and History(home).read("work")[1][-1].tokens


@pytest.mark.linux
def test_a_detached_answer_is_followed_and_collected(home, tiny_granite, whole, gate):
    left = run("deltafin", "chat", "Why?", "--detach", "--model", tiny_granite, *SAMPLE)
    name = left.stdout.strip()
    assert (left.returncode, History(home).find(name).state) == (0, "running")
    assert f"chats stop {name}" in run("deltafin", "chat", "More", "--continue").stderr
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started(command("deltafin", "chat", "--continue"), **pipes) as following:
        while b"Reading the prompt: layer" not in (line := following.stderr.readline()):
            assert line
        following.send_signal(signal.SIGINT)
        assert following.wait(30) == 130
    gate(None)
    result = run_json("deltafin", "chat", "--name", name)
    assert (result["output_ids"], result["prompt_ids"]) == (whole.output_ids, whole.prompt_ids)
    assert (home.logs / "detached.log").read_text() == ""
    wait_until(lambda: not list(home.answers.iterdir()))


@pytest.mark.linux
@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_a_detached_answer_goes_on_where_it_ended(home, tiny_granite, whole, gate, how):
    run("deltafin", "chat", "Why?", "--detach", "--name", "work", "--model", tiny_granite, *SAMPLE)
    gate(4)
    wait_until(lambda: stored_tokens(home) == 4, 60)
    if how == "killed":
        (request,) = wait_until(lambda: status()["daemon"]["requests"])
        assert request["label"].endswith(" (work)")
        psutil.Process(request["pid"]).kill()
        stop_daemon(home)
    else:
        with started(command("deltafin", "chats", "stop")) as stopping:
            wait_until(lambda: gate(1) or stopping.poll() is not None)
        assert run_json("deltafin", "chat", "--name", "work")["finish_reason"] == "interrupt"
    wait_until(lambda: History(home).find("work").state != "running")
    gate(None)
    assert run_json("deltafin", "chat", "--name", "work")["output_ids"] == whole.output_ids


@pytest.mark.linux
def test_an_answer_goes_on_after_its_terminal_is_closed(home, tiny_granite, whole, gate):
    keyboard, terminal = pty.openpty()
    arguments = command("deltafin", "chat", "Why?", "--name", "work", "--model", tiny_granite)
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with started(["setsid", "--ctty", *arguments, *map(str, SAMPLE)], **ends) as chat:
        gate(4)
        wait_until(lambda: stored_tokens(home) == 4, 60)
        os.close(keyboard), os.close(terminal)
        gate(None)
        assert chat.wait(60) == 0
    assert History(home).find("work").is_unseen
    assert run_json("deltafin", "chat", "--continue")["output_ids"] == whole.output_ids


@pytest.mark.linux
def test_a_question_outlives_a_hang_up_while_its_model_loads(home, tiny_granite, whole):
    arguments = command("deltafin", "chat", "Why?", "--model", tiny_granite, *SAMPLE)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started([*arguments, "--json"], **pipes) as chat:
        while not (line := chat.stderr.readline()).startswith(b"Model:"):
            assert line
        chat.send_signal(signal.SIGHUP)
        assert json.loads(chat.communicate(timeout=60)[0])["output_ids"] == whole.output_ids
    assert run_json("deltafin", "chat", "--continue")["output_ids"] == whole.output_ids


def test_a_detached_question_that_fails_says_why_and_is_kept(home):
    first = run("deltafin", "chat", "Why?", "--detach", "--name", "work", "--model", "no/such")
    later = run("deltafin", "chat", "--name", "work")
    assert later.returncode == 1 and "no/such" in later.stderr
    assert "The question is kept" in (first if first.returncode else later).stderr
    messages = json.loads(run("deltafin", "chats", "show", "--json").stdout)["messages"]
    assert messages == user("Why?")
