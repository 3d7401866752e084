"""Ctrl-C before each line that does a pass's bookkeeping: its rows go on to the same bits."""

import contextlib
import sys

import pytest

from deltafin.client import load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.engine import long_step, rows, sweep
from deltafin.client.engine.prompt_plan import PromptPlan
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.profile import Profile
from deltafin.client.saved.prompts import PromptCheckpoint
from deltafin.client.store import access, leases
from deltafin.client.weights import spine, weights
from support.internals import engine_of, pace
from support.running import slots, wait_until

FILES = {module.__file__ for module in (access, leases, long_step, rows, spine, sweep, weights)}


@contextlib.contextmanager
def watching(on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename in FILES else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def striking(line, count):
    """Interrupts when that line is reached for the `count`th time."""
    seen = []

    def on_line(reached):
        seen.extend([reached] * (reached == line))
        if len(seen) == count:
            raise KeyboardInterrupt

    return watching(on_line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "stride"),
    [(None, 5), *(pytest.param(*each, marks=pytest.mark.stress) for each in ((None, 1), (2, 7)))],
)
@pytest.mark.parametrize("is_long", [False, True])
def test_an_interrupted_pass_goes_on_to_the_same_bits(home, tiny_granite, room, stride, is_long):
    with load(tiny_granite, memory=room and slots(tiny_granite, room)) as model:
        engine = engine_of(model)

        def begun():
            """One step waits before its second layer, so that the groups must change."""
            steps = [
                SequenceStep(ids, engine.network.make_cache()) for ids in ([5, 80, 113], [7, 42])
            ]
            if is_long:
                plan, new = (
                    PromptPlan(2, 3, 2, True),
                    PromptCheckpoint(home, None, print).new_scratch,
                )
                fields = steps[0].ids, steps[0].state
                steps = [long_step.LongStep(*fields, plan=plan, new_file=new, new_scratch=new)]
            engine.run(steps, Profile(), pace(lambda step: step is steps[0] and step.layer < 1))
            return steps

        def results(steps):
            engine.run(steps, Profile())
            return [(step.logits.tobytes(), step.routes().ids.tobytes()) for step in steps]

        expected, steps, lines = results(begun()), begun(), []
        with watching(lines.append):
            results(steps)
        struck, targets = 0, sorted(set(lines))[::stride]
        for line in targets:
            results(begun())  # So that whatever can be kept is.
            steps = begun()
            try:
                with striking(line, (lines.count(line) + 1) // 2):
                    engine.run(steps, Profile())
            except KeyboardInterrupt:
                struck += 1
            assert results(steps) == expected, line
        assert struck > len(targets) / 2 > 5
    wait_until(lambda: ask_daemon(home).leases == 0)
