"""The interactive chat, on a real pseudo-terminal."""

import json
import os
import pty
import select
import subprocess

import pytest

from deltafin.client import load
from support.running import command, run_json, started


def until_prompt(keyboard):
    # The editor turns bracketed paste on when it is ready for a line.
    screen = b""
    while b"\x1b[?2004h" not in screen:
        assert select.select([keyboard], [], [], 60)[0], screen
        screen += os.read(keyboard, 4096)
    return screen


@pytest.mark.slow
def test_a_conversation_keeps_its_history_until_it_is_cleared(home, tiny_granite):
    keyboard, terminal = pty.openpty()
    arguments = command("deltafin", "chat", "--model", tiny_granite, "--max-new", 4, "--json")
    options = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
    with started(arguments, env=os.environ | {"TERM": "xterm"}, **options) as chat:

        def type_line(line):
            until_prompt(keyboard)
            os.write(keyboard, line)

        replies = []
        for line in (b"One\r", b"Two\r", b"/clear\r", b"\x1b[A\x1b[A\x1b[A\r"):
            type_line(line)
            if line != b"/clear\r":
                replies.append(json.loads(chat.stdout.readline()))
        type_line(b"\x04")
        assert chat.wait(30) == 0
    os.close(keyboard), os.close(terminal)

    first, second, again = replies
    history = [
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": first["text"]},
        {"role": "user", "content": "Two"},
    ]
    with load(tiny_granite) as model:
        assert second["prompt_ids"] == model.chat(history).prompt_ids
    assert again["prompt_ids"] == first["prompt_ids"]


@pytest.mark.slow
def test_continue_recalls_the_question_and_finishes_its_answer(home, tiny_granite):
    cut = run_json("deltafin", "chat", "Why\x1b?", "--model", tiny_granite, "--max-new", 2)
    keyboard, terminal = pty.openpty()
    arguments = command("deltafin", "chat", "--continue", "--max-new", 2, "--json")
    options = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
    with started(arguments, env=os.environ | {"TERM": "xterm"}, **options) as chat:
        screen = until_prompt(keyboard)
        ids = json.loads(chat.stdout.readline())["output_ids"]
    os.close(keyboard), os.close(terminal)
    assert rb"question 1, 'Why\x1b?'" in screen
    assert (ids[:2], len(ids)) == (cut["output_ids"], 4)


@pytest.mark.slow
def test_commands_change_the_next_question_and_are_never_sent(
    home, tiny_granite, tiny_k3, tmp_path
):
    run_json("deltafin", "chat", "Earlier", "--model", tiny_granite, "--max-new", 1)
    (tmp_path / "my notes.txt").write_text("A\n")
    keyboard, terminal = pty.openpty()
    arguments = command("deltafin", "chat", "--model", tiny_granite, "--max-new", 2, "--json")
    options = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with started(
        [*arguments, "--name", "work"], env=os.environ | {"TERM": "xterm"}, **options
    ) as chat:
        until_prompt(keyboard)

        def said_after(keys):
            os.write(keyboard, keys.encode())
            return until_prompt(keyboard).decode(errors="replace")

        said_after("\x1b[A\r")
        assert "Did you mean /model?" in said_after("/modle x\r")
        assert "/retry" in said_after("/help\r")
        assert "does not think" in said_after("/effort high\r")
        assert "was not found" in said_after("/model nothing\r")
        assert "Cannot read gone" in said_after("/file gone\r")
        for keys in ("/system Be brief.\r", "/file 'my notes.txt'\r", "a\x1b\rb\\\rc\r"):
            said_after(keys)
        for keys in ('"""d\r\re\\\r"""\r', "/etc/hosts?\r", "// f\r", "/* g */\r", "//bye\r"):
            said_after(keys)
        for keys in (f"/model {tiny_k3}\r", "/effort off\r", "/effort much\r", "/retry\r"):
            said_after(keys)
        os.write(keyboard, b"/bye\r")
        assert chat.wait(30) == 0
        *_, retried = map(json.loads, chat.stdout)
    os.close(keyboard), os.close(terminal)

    kept = run_json("deltafin", "chats", "export", "work")
    questions = [each["content"] for each in kept["messages"] if each["role"] != "assistant"]
    with_file = "my notes.txt:\n```\nA\n```\n\na\nb\nc"
    with_slashes = ["/etc/hosts?", "// f", "/* g */", "/bye"]
    assert questions == ["Be brief.", "Earlier", with_file, "d\n\ne\\", *with_slashes]
    with load(tiny_k3) as model:
        assert retried["prompt_ids"] == model.chat(kept["messages"][:-1], effort="off").prompt_ids
