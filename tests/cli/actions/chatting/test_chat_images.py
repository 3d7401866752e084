"""Images in `deltafin chat`: the library's tokens, later turns, other models, and refusals."""

import json
import os
import pty
import select
import subprocess

import pytest
from typer.testing import CliRunner

from deltafin.cli.actions.answers import Answers
from deltafin.cli.actions.chatting.chat import Chat
from deltafin.cli.deltafin import app
from deltafin.client import DeltafinError, load
from deltafin.client.conversations.attachments import attached
from deltafin.client.conversations.history import History
from support.running import command, run, run_json, started
from support.serving import user
from support.vision import HEIC, image_file, image_part, make_seeing_k3, url_of

ONE, TWO = image_file(seed=1), image_file(seed=2)
WHY = {"type": "text", "text": "Why?"}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return make_seeing_k3(tmp_path_factory.mktemp("models") / "seeing")


@pytest.fixture(autouse=True)
def folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.txt").write_bytes(ONE)


def deltafin(*arguments, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def ask(*arguments, **options):
    result = deltafin("chat", *arguments, "--max-new", 3, "--logprobs", 1, "--json", **options)
    return json.loads(result.stdout) | {"said": result.stderr}


def messages():
    return json.loads(deltafin("chats", "export", "--json").stdout)["messages"]


def by_the_library(folder, messages, max_new=3):
    with load(folder, saved_state=0) as model:
        return model.chat(messages, max_new=max_new, logprobs=1).finish()


def is_same(result, reply):
    own = [each["logprob"] for each in result["logprobs"]]
    right = pytest.approx([each.logprob for each in reply.logprobs], abs=1e-4)
    return (result["output_ids"], own) == (reply.output_ids, right)


@pytest.mark.slow
def test_a_conversation_shows_the_model_its_own_copy_of_each_image(seeing, home, tmp_path):
    first = ask("Why?", "--file", "one.txt", "--file", "-", "--model", seeing, input=TWO)
    assert "6 rows" in first["said"]
    assert messages()[:1] == user([image_part(ONE), image_part(TWO), WHY])
    assert is_same(first, by_the_library(seeing, messages()[:1]))

    (tmp_path / "one.txt").unlink()
    second = ask("And?", "--continue")
    assert is_same(second, by_the_library(seeing, messages()[:3]))
    assert second["stats"]["cached_tokens"] >= len(first["prompt_ids"]) - 1
    assert "one.txt (61 by 45 pixels, 6 rows" in deltafin("chats", "show").stdout
    assert f"![one.txt]({url_of(ONE)})" in deltafin("chats", "export").stdout

    home.conversations.write_bytes(home.conversations.read_bytes().replace(ONE[50:70], bytes(20)))
    third = ask("So?", "--continue")
    assert "one.txt was damaged" in third["said"]
    assert messages()[0]["content"][0] == image_part(TWO)
    assert is_same(third, by_the_library(seeing, messages()[:5]))
    deltafin("forget")
    assert list(home.states.iterdir()) == []


@pytest.mark.slow
def test_a_model_without_a_tower_goes_on_without_earlier_images(seeing, tiny_granite):
    ask("Why?", "--file", "one.txt", "--model", seeing)
    before = messages()
    with pytest.raises(DeltafinError, match="has no vision tower"):
        ask("--continue", "--model", tiny_granite)
    assert messages() == before
    blind = ask("And?", "--continue", "--model", tiny_granite)
    assert "cannot see, so the earlier images are left out" in blind["said"]
    told = [*user("[The image one.txt is left out.]\n\nWhy?"), *messages()[1:3]]
    assert blind["prompt_ids"] == by_the_library(tiny_granite, told).prompt_ids
    assert is_same(
        ask("So?", "--continue", "--model", seeing), by_the_library(seeing, messages()[:5])
    )


@pytest.mark.parametrize(
    ("arguments", "data", "cause"),
    [
        ("Why? --file one.txt", None, "has no vision tower: send it only text"),
        ("Why? --file one.txt --detach", None, "has no vision tower"),
        ("Why? --file -", HEIC, "Standard input is a HEIC image"),
        ("Why? --file -", ONE[:-30], "Standard input is a PNG file that is damaged"),
        ("", ONE, "Standard input is an image: .*--file -"),
    ],
    ids=["no tower", "detached", "heic", "cut", "as a prompt"],
)
def test_what_cannot_be_seen_is_refused_before_the_model_loads(
    home, tiny_granite, monkeypatch, arguments, data, cause
):
    monkeypatch.setattr(Answers, "_load", lambda *_: pytest.fail("The model was loaded."))
    with pytest.raises(DeltafinError, match=cause):
        ask(*arguments.split(), "--model", tiny_granite, input=data)
    assert History(home).all() == [] and not list(home.answers.glob("*"))


@pytest.mark.slow
def test_a_question_whose_process_ended_is_answered_with_its_image(seeing):
    chat = Chat(None, False, None, {"model": str(seeing)}, {})
    with chat.ask("Why?", attached((), "one.png", ONE)) as answering:
        answering.keep()
    begun = ask("--continue", "--model", seeing)
    whole = by_the_library(seeing, user([image_part(ONE), WHY]), max_new=6)
    assert begun["output_ids"] + ask("--continue")["output_ids"][3:] == whole.output_ids


@pytest.mark.slow
def test_a_detached_question_says_its_cost_and_is_answered(seeing):
    flags = "--detach", "--model", seeing, "--max-new", 3, "--logprobs", 1, "--json"
    left = run("deltafin", "chat", "--file", "one.txt", *flags)
    assert "one.txt (61 by 45 pixels, 6 rows of the prompt)" in left.stderr
    result = run_json("deltafin", "chat", "--continue")
    assert is_same(result, by_the_library(seeing, user([image_part(ONE)])))


@pytest.mark.slow
def test_an_image_waits_on_a_terminal_for_a_model_that_sees(seeing, tiny_granite):
    keyboard, terminal = pty.openpty()
    flags = "--model", seeing, "--max-new", 3, "--logprobs", 1, "--json"
    options = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}

    def screen_after(line):
        os.write(keyboard, line.encode())
        screen = b""
        while b"\x1b[?2004h" not in screen:  # The editor is ready for a line.
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096)
        return " ".join(screen.decode().split())

    environment = os.environ | {"TERM": "xterm"}
    with started(command("deltafin", "chat", *flags), env=environment, **options) as chat:
        screen_after("")
        assert "one.txt (61 by 45 pixels, 6 rows" in screen_after("/file one.txt\r")
        screen_after(f"/model {tiny_granite}\r")
        assert "has no vision tower" in screen_after("Why?\r")
        screen_after(f"/model {seeing}\r"), screen_after("Why?\r"), screen_after("/retry\r")
        os.write(keyboard, b"\x04")
        results = list(map(json.loads, chat.stdout))
    os.close(keyboard), os.close(terminal)
    right = by_the_library(seeing, user([image_part(ONE), WHY]))
    assert [is_same(each, right) for each in results] == [True, True]
