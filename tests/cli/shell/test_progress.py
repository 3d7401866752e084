"""Progress on standard error, and where it must stay away."""

import contextlib
import json
import os
import pty
import sys

import pytest

from deltafin.cli.actions.answers import Answers
from deltafin.cli.actions.batch import run_batch
from deltafin.cli.shell import progress
from deltafin.cli.shell.output import is_output_unseen
from deltafin.cli.shell.progress import Calm, Terminal


@pytest.fixture
def at_once(monkeypatch):
    for name in ("QUIET_S", "LINE_EVERY_S", "RAREST_LINE_S"):
        monkeypatch.setattr(progress, name, 0)


def test_lines_come_more_rarely_as_the_work_goes_on():
    calm = Calm(0)
    lines = [second for second in range(3600) if calm.is_due(second)]
    assert lines[:3] == [1, 6, 11] and lines[-1] - lines[-2] == 60


@pytest.mark.parametrize(
    ("output", "errors", "is_unseen"),
    [
        ("file", "terminal", True),
        ("file", "pipe", True),
        ("pipe", "file", True),
        ("pipe", "terminal", False),
        ("terminal", "terminal", False),
        ("file", "file", False),
    ],
)
def test_output_is_unseen_only_where_it_cannot_meet_the_progress(
    tmp_path, monkeypatch, output, errors, is_unseen
):
    ends = [*pty.openpty(), *os.pipe(), os.open(tmp_path / "file", os.O_CREAT | os.O_WRONLY)]
    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
        _, terminal, _, pipe, file = (stack.enter_context(os.fdopen(end, "wb", 0)) for end in ends)
        streams = {"terminal": terminal, "pipe": pipe, "file": file}
        patch.setattr(sys, "stdout", streams[output])
        patch.setattr(sys, "stderr", streams[errors])
        assert is_output_unseen() == is_unseen


def test_on_a_terminal_the_whole_outlasts_its_steps_and_is_wiped(at_once, monkeypatch, capsys):
    for name, value in (("TTY_COMPATIBLE", "1"), ("TTY_INTERACTIVE", "1"), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    with Terminal(estimates=True) as terminal:
        for done in (1, 2):
            terminal.progress("Reading [red]", done, 9)
        terminal.follow(lambda: "2 lines done")
        terminal.progress("Reading [red]", 9, 9)
        terminal.inform("A note.")
    before, after = capsys.readouterr().err.split("A note.")
    assert "Reading [red]" in before and "Reading" not in after
    assert "2 lines done" in after and "\x1b[2K" in after.rpartition("2 lines done")[2]


def test_a_redirected_answer_and_a_batch_show_their_progress(
    home, tiny_granite, tmp_path, at_once, capfd
):
    flags = {"model": tiny_granite, "draft": "off"}
    with Answers(False, **flags) as answers:
        answers.show(reply := answers.model.complete([5, 6], max_new=5))
    output, errors = capfd.readouterr()
    assert output.rstrip("\n") == reply.text.rstrip("\n")
    assert "Reading 2 tokens, layer 3 of 3, " in errors and " left: " in errors
    assert "Answering: 3 tokens, " in errors and ", at most " in errors

    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    run_batch(source, tmp_path / "out.jsonl", 1, {"max_new": 3}, flags, as_json=True)
    output, errors = capfd.readouterr()
    assert json.loads(output)["answered"] == 2
    assert "1 of 2 lines done, 3 tokens, about " in errors
