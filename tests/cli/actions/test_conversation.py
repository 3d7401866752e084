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
