"""How far a request is, as its own client and the daemon tell it."""

import contextlib
import os
import signal
import sys
import threading

import psutil
import pytest

from deltafin.cli.views.status import describe
from deltafin.client import load, status
from deltafin.client.control.launch import stop_daemon
from deltafin.client.control.store_status import StatusReader
from deltafin.client.decoding.load import LoadMeter
from deltafin.client.decoding.status_feed import _Sender
from deltafin.client.decoding.timing import Speed
from deltafin.client.profile import Phase, Profile
from deltafin.client.requests.openai_fields import text_spec
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.protocol.activity import Activity, Running, describe_activity
from support.internals import engine_of
from support.running import started, wait_until


def submit(model, max_new=6):
    return model.submit(model.prepare(text_spec([*range(40, 70)], max_new=max_new)))


def told(home):
    return status(home.root)["daemon"]["requests"]


def feeds():
    return {thread for thread in threading.enumerate() if thread.name == "deltafin-status"}


def test_a_request_goes_through_its_phases_and_layers(plain, monkeypatch):
    model, seen = plain(), []
    network, generation = engine_of(model).network, submit(model)

    def watched(*arguments, compute=network.layer):
        seen.append(generation.activity)
        return compute(*arguments)

    monkeypatch.setitem(vars(network), "layer", watched)
    assert (generation.activity.phase, generation.activity.read_tokens) == ("queued", 0)
    model.step()
    assert [(each.phase, each.layer) for each in seen] == [
        ("prompt", layer) for layer in range(network.layers)
    ]
    assert [each.seconds_left is None for each in seen[:3]] == [True, True, False]
    assert 0 == seen[0].read_tokens < seen[1].read_tokens < seen[-1].read_tokens < 30
    assert f"layer 3 of {network.layers}, " in model.observer.steps[3][0]
    assert model.observer.steps[3][0].endswith(" left")

    model.step()
    now = generation.activity
    assert (now.phase, now.read_tokens, now.output_tokens) == ("answer", 30, 2)
    assert now.seconds_per_token and now.seconds_left <= 4 * now.seconds_per_token
    generation.park()
    assert (generation.activity.phase, generation.activity.seconds_left) == ("parked", None)
    generation.cancel()


def test_an_answer_that_only_the_context_limits_has_a_rate_and_no_time_left(plain):
    model = plain()
    generation = submit(model, max_new=None)
    model.step(), model.step()
    assert generation.activity.seconds_per_token and generation.activity.seconds_left is None
    generation.cancel()


def test_time_left_counts_down_to_the_next_note_and_leaves_out_a_pause():
    now = [0.0]
    speed = Speed(1.0, lambda: now[0])
    for now[0], done in ((100, 1), (110, 2), (120, 3)):
        speed.note(done)
    assert (speed.seconds_each, speed.seconds_until(10)) == (10, 70)
    now[0] = 124
    assert speed.seconds_until(10) == 66
    now[0] = 500
    assert speed.seconds_until(10) == 60
    speed.pause()
    for now[0], done in ((9000, 4), (9010, 5)):
        speed.note(done)
    assert speed.seconds_until(10) == 50


def test_the_load_is_measured_within_a_pass_and_follows_the_latest():
    delivered, first, second = {}, Profile(), Profile()
    meter = LoadMeter(delivered)
    assert meter.measure() is None
    meter.begin_pass(first)
    first.seconds.update({Phase.SPINE_WAIT: 2, Phase.EXPERT_WAIT: 1, Phase.EXPERTS: 1})
    delivered["drive"] = 800
    load = meter.measure()
    assert (load.waiting, load.computing, load.rates) == (0.75, 0.25, {"drive": 200})
    meter.begin_pass(second)
    second.seconds[Phase.ATTENTION] = 60
    assert meter.measure().computing > 0.99


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            ("prompt", 11, 93, 2600, 20000, 0, 540.0, None),
            "Reading the prompt: layer 12 of 93, 2,600 of 20,000 tokens, 9 min left",
        ),
        (
            ("thinking", 40, 93, 9, 9, 1, None, 12.5),
            "Thinking: layer 41 of 93, 1 token, 12.5 s each",
        ),
        (
            ("answer", 3, 24, 9, 9, 50, 0.2, 0.025),
            "Answering: 50 tokens, 40.0 a second, at most 1 s left",
        ),
        (
            ("queued", 0, 24, 0, 9, 0, None, None),
            "Waiting its turn: 0 of 9 tokens of the prompt read",
        ),
        (("parked", 0, 24, 9, 9, 7, None, 1.0), "Parked: 7 tokens made"),
    ],
)
def test_an_activity_is_put_in_one_line(fields, words):
    assert describe_activity(Activity("request 1", *fields)) == words


def test_status_lists_requests_while_their_connection_is_taken_and_until_they_end(
    plain, common_home, tiny_k3
):
    model = plain()
    model.limit_parallel(1)
    earlier = feeds()
    first, second = submit(model), submit(model)
    labels = first.activity.label, second.activity.label

    def own():
        return [each for each in told(common_home) if each["label"] in labels]

    # As it is for as long as a layer waits for a drive.
    with engine_of(model).store._lock:
        model.step()
        wait_until(lambda: [each["phase"] for each in own()] == ["answer", "queued"])
    one, other = own()
    assert (one["pid"], one["model"], one["output_tokens"]) == (os.getpid(), str(tiny_k3), 1)
    assert one["label"] == first.activity.label != other["label"]
    lines = [line.text for line in describe(StatusReader(common_home.root).look(), 200)]
    place = next(n for n, line in enumerate(lines) if line.startswith(f"Request   {one['label']},"))
    assert lines[place + 1].strip() == "Answering: 1 token"
    first.cancel(), second.cancel()
    wait_until(lambda: not own())
    wait_until(lambda: feeds() <= earlier)


@pytest.mark.slow
def test_requests_go_with_a_killed_client(home, tiny_granite):
    program = (
        "import sys, time; from deltafin.client import load; model = load(sys.argv[1]);"
        "next(reply := model.complete([5, 6])); time.sleep(600)"
    )
    with started([sys.executable, "-c", program, tiny_granite]) as client:
        wait_until(lambda: find_daemon(home) and told(home), 60)
        assert [each["pid"] for each in told(home)] == [client.pid]
        client.send_signal(signal.SIGKILL)
        client.wait()
        assert told(home) == []


@pytest.mark.slow
def test_a_stopped_daemon_blocks_no_telling_and_the_next_one_hears_of_the_request(
    home, tiny_granite
):
    with load(tiny_granite, draft="off", saved_state="off") as model:
        expected = model.complete([*range(40, 70)], max_new=6).finish().output_ids
        daemon = psutil.Process(find_daemon(home).pid)
        generation = submit(model)
        model.step()
        daemon.suspend()
        with contextlib.closing(_Sender(home)) as sender:
            address, client = engine_of(model).store.known_as
            large = Running(client, routed=[(0, [1] * 100_000)])
            assert all(sender.send(address, large) for _ in range(100))  # Beyond all buffers.
        daemon.resume()
        stop_daemon(home)
        wait_until(lambda: not engine_of(model).store.known_as)
        model.step()
        wait_until(lambda: [each["output_tokens"] for each in told(home)] == [2])
        while model.step():
            pass
        assert generation.answer.output_ids == expected
