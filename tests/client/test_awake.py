import sys

import psutil

from deltafin.client import awake, load
from support.running import wait_until


def test_sleep_is_held_off_for_just_as_long_as_an_answer_runs(home, tiny_granite, monkeypatch):
    command = [sys.executable, "-c", "input('holding sleep off')"]
    monkeypatch.setattr(awake, "_holder", lambda: command)

    def holders():
        children = [child for child in psutil.Process().children() if child.status() != "zombie"]
        return [child for child in children if child.cmdline() == command]

    with load(tiny_granite) as model:
        reply = model.complete("Hi", max_new=3)
        next(reply)
        assert len(wait_until(holders)) == 1  # A new process shows its command a moment late.
        reply.finish()
        assert holders() == []
