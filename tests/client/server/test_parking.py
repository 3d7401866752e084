"""Waiting, hanging up, coming back and failing."""

import contextlib
import http.client
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from deltafin.client.control.launch import ask_daemon
from deltafin.client.decoding import token_picker
from deltafin.client.decoding.generation import Generation
from deltafin.tiers.errors import BudgetError, StoreError
from support.running import command, slots, started, wait_until
from support.serving import CHAT, RESPONSES, TEXT, asking, events_of, joined, serving, user


@pytest.fixture
def limit(k3, monkeypatch):
    """Changes the shared server's limits, and starts with nothing parked."""
    tracker, limits = k3.tracker, k3.tracker.limits

    def change(**changes):
        monkeypatch.setattr(tracker, "limits", replace(limits, **changes))

    change(parked_s=0)
    wait_until(lambda: not k3.health()["parked"])
    change()
    return change


@pytest.fixture
def interrupt(k3, monkeypatch):
    """Sends a request, and hangs up as its fourth token is chosen."""

    def run(**body):
        reached, left, sample = threading.Event(), threading.Event(), token_picker.sample

        def pausing(*arguments):
            if arguments[-1] == 3:
                reached.set()
                left.wait(30)
            return sample(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(token_picker, "sample", pausing)
            with asking(k3, stream=True, **body):
                assert reached.wait(30)
            wait_until(lambda: not k3.health()["running"])
            left.set()
        tracked = next(reversed(k3.tracker._kept))
        wait_until(lambda: len(tracked.answers[0].output_ids) > 3)
        return tracked

    return run


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        (CHAT, {"messages": user("Wait"), "max_tokens": 1, "stream": True}, b": keep-alive\n"),
        (
            RESPONSES,
            {"input": "Wait", "max_output_tokens": 2, "stream": True},
            b"event: response.in",
        ),
        (TEXT, {"prompt": "Wait", "max_tokens": 1}, b" "),
    ],
)
def test_headers_and_keep_alives_come_before_any_work(path, body, sign, k3):
    with contextlib.ExitStack() as stack:
        with k3.held():
            reply, seen = stack.enter_context(asking(k3, path, **body)), b""
            while seen.count(sign) < 3:
                seen += reply.read1()
        text = (seen + reply.read()).decode()
    last = events_of(text)[-1] if body.get("stream") else json.loads(text)
    assert last.get("type") == "response.incomplete" or last["choices"][0]["finish_reason"]


def test_concurrent_requests_share_passes_and_a_full_queue_says_when_to_return(
    k3, library, limit, monkeypatch
):
    limit(parallel=2, queue=1)
    prompts, sizes, run = ["red", "green", "blue"], [], k3.engine.run
    right = [library.complete(prompt, max_new=5).finish().text for prompt in prompts]
    monkeypatch.setattr(k3.engine, "run", lambda s, *rest: (sizes.append(len(s)), run(s, *rest)))
    with contextlib.ExitStack() as stack:
        with k3.held():
            bodies = [{"prompt": each, "max_tokens": 5, "stream": True} for each in prompts]
            replies = [stack.enter_context(asking(k3, **body)) for body in [*bodies, bodies[0]]]
            refused = k3.post(TEXT, prompt="One more")
        texts = [joined(events_of(reply.read().decode()), "text") for reply in replies]
    assert texts == [*right, right[0]]
    assert set(sizes) == {3} and len(sizes) <= 5
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert int(refused.headers["Retry-After"]) > 0


def test_a_finished_greedy_request_is_answered_again_without_a_pass(k3):
    first = k3.ask(TEXT, prompt="Again", max_tokens=4)
    with k3.held():
        second = k3.ask(TEXT, prompt="Again", max_tokens=4, user="another", temperature=0)
    usage = second["usage"]
    assert second["choices"] == first["choices"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"]


@pytest.mark.parametrize("cap", [None, 0])
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"logprobs": 0}], ids=str)
def test_a_request_resumes_where_it_was_left(options, cap, k3, library, limit, interrupt):
    limit(parked_memory=cap)
    prompt = f"Resume {cap} {options}"
    tracked = interrupt(prompt=prompt, max_tokens=10, **options)
    begun = tracked.answers[0]
    assert k3.health()["parked"] == (cap is None)
    right = library.complete(prompt, max_new=10, seed=begun.seed, **options).finish()
    assert len(begun.output_ids) < 10
    (choice,) = k3.ask(TEXT, prompt=prompt, max_tokens=10, **options)["choices"]
    (answer,) = tracked.answers
    assert (choice["text"], answer.output_ids) == (right.text, right.output_ids)
    assert (answer is begun) == (cap is None)
    if "logprobs" in options:
        assert None not in choice["logprobs"]["token_logprobs"]
    elif cap == 0:
        assert answer.stats.passes <= 5 and answer.stats.cached_tokens == len(right.prompt_ids)


def test_the_longest_parked_gives_way_to_the_cap(k3, limit, interrupt):
    first = interrupt(prompt="First", max_tokens=10)
    limit(parked_memory=first.claim * 3 // 2)
    second = interrupt(prompt="Later", max_tokens=10)
    assert (first.claim, k3.health()["parked_bytes"]) == (0, second.claim)
    assert second.claim


def test_parked_work_gives_way_to_a_request_that_lacks_memory(k3, limit, interrupt, monkeypatch):
    parked, admit = interrupt(prompt="In the way", max_tokens=10), Generation.admit

    def admit_alone(generation, others):
        if parked.claim:
            raise BudgetError("There is no room.")
        admit(generation, others)

    monkeypatch.setattr(Generation, "admit", admit_alone)
    assert k3.ask(TEXT, prompt="Large", max_tokens=2)["usage"]["completion_tokens"] == 2
    assert not parked.claim


def test_a_failure_is_one_requests_alone_and_its_work_is_kept(k3, library, monkeypatch):
    sample, failures = (
        token_picker.sample,
        {1: KeyError("secret"), 2: StoreError("The drive is gone.")},
    )

    def failing(logits, temperature, top_p, seed, place):
        if seed in failures and place == 2:
            raise failures[seed]
        return sample(logits, temperature, top_p, seed, place)

    monkeypatch.setattr(token_picker, "sample", failing)
    body = {"prompt": "Fail", "max_tokens": 5, "temperature": 1}
    with contextlib.ExitStack() as stack:
        with k3.held():
            bodies = [body | {"seed": seed, "stream": seed != 2} for seed in (1, 2, 3)]
            replies = [stack.enter_context(asking(k3, **each)) for each in bodies]
            assert replies[1].status == 200
        bug, sound = (reply.read().decode() for reply in replies[::2])
        with pytest.raises(http.client.IncompleteRead) as broken:
            replies[1].read()
        fault = broken.value.partial
    assert events_of(bug)[-1]["error"]["type"] == "server_error" and "secret" not in bug
    assert json.loads(fault)["error"]["message"] == "The drive is gone."
    failed = k3.events(RESPONSES, input="Fail", temperature=1, seed=2)[-1]
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    failures.clear()
    right = [library.complete("Fail", max_new=5, temperature=1, seed=s).finish() for s in (2, 3)]
    assert joined(events_of(sound), "text") == right[1].text
    assert k3.ask(TEXT, seed=2, **body)["choices"][0]["text"] == right[0].text


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_sdk_takes_no_late_failure_for_an_answer_and_its_retry_goes_on(
    k3, library, monkeypatch
):
    right, sample, places = library.complete("Late", max_new=4).finish(), token_picker.sample, []
    has_status = threading.Semaphore(0)
    hooks = {"response": [lambda response: has_status.release()]}
    watched = openai.DefaultHttpxClient(trust_env=False, event_hooks=hooks)

    def failing_twice(*arguments):
        places.append(arguments[-1])
        if arguments[-1] == 2 and places.count(2) <= 2:
            assert has_status.acquire(timeout=30)
            raise StoreError("The drive is gone.")
        return sample(*arguments)

    monkeypatch.setattr(token_picker, "sample", failing_twice)
    body = {"model": "", "prompt": "Late", "max_tokens": 4}
    with k3.sdk.with_options(http_client=watched) as sdk:
        with pytest.raises(openai.APIConnectionError):
            sdk.completions.create(**body)
        (choice,) = sdk.with_options(max_retries=1).completions.create(**body).choices
    assert (choice.text, places) == (right.text, [0, 1, 2, 2, 2, 3])


def test_health_fails_and_nobody_waits_when_the_generating_thread_dies(tiny_granite, server_home):
    with serving(tiny_granite, server_home) as server, ThreadPoolExecutor() as pool:
        assert server.http.get("/health").status_code == 200
        with server.held():
            waiting = pool.submit(server.events, TEXT, prompt="Hi", max_tokens=100_000)
            wait_until(lambda: server.health()["queued"])
            server.model.step = lambda _: 1 / 0
        assert "has died" in waiting.result()[-1]["error"]["message"]
        assert server.http.get("/health").status_code == 503
        assert server.post(TEXT, prompt="More").status_code == 503
        assert "ZeroDivisionError" in "".join(server.notes.warned)


@pytest.mark.slow
def test_a_client_that_keeps_hanging_up_gets_its_answer_for_the_same_reads(tiny_k3, home, library):
    prompt, has_advanced = list(range(40, 240)), threading.Event()
    right = library.complete(prompt, max_new=1).finish()

    def reads():
        return sum(ask_daemon(home).units_read.values())

    def run_one_layer(steps, profile, pace):
        first, stays = steps[0].layer, pace.stays

        def await_hang_up(step):
            if step.layer > first:
                has_advanced.set()
                wait_until(lambda: not stays(step))
            return stays(step)

        pace.stays = await_hang_up
        run(steps, profile, pace)
        has_advanced.set()

    with serving(tiny_k3, home, saved_state="off", memory=slots(tiny_k3, 10)) as server:
        server.ask(TEXT, prompt=prompt, max_tokens=1, stop="A first run fills the cache.")
        before = reads()
        server.ask(TEXT, prompt=prompt, max_tokens=1, stop="The unbroken run.")
        unbroken, before, tries, layers = reads() - before, reads(), 0, [0]
        run, server.engine.run = server.engine.run, run_one_layer
        while True:
            has_advanced.clear()
            with asking(server, prompt=prompt, max_tokens=1, stream=bool(tries % 2)):
                assert has_advanced.wait(60)
            tries += 1
            wait_until(lambda: not server.health()["running"])
            with server.held():  # Which waits until the work has stopped.
                tracked = next(reversed(server.tracker._kept))
                layers += [each.step.layer for each in tracked.live if each.step]
            if tracked.is_done:
                break
        (choice,) = server.ask(TEXT, prompt=prompt, max_tokens=1)["choices"]
        broken = reads() - before
    print(f"{tries} tries, stopping at {layers}; {broken} reads against {unbroken}")
    assert (tracked.answers[0].output_ids, choice["text"]) == (right.output_ids, right.text)
    assert tries >= 3 and len(set(layers)) >= 3 and layers == sorted(layers)
    assert broken <= 1.25 * unbroken


@pytest.mark.slow
def test_the_command_announces_itself_and_stops_in_order(hub, home, tiny_granite):
    hub.publish("test/granite", tiny_granite)
    line = command("deltafin", "serve", "--model", "test/granite", "--port", 0)
    with started(line, stderr=subprocess.PIPE, text=True) as child:
        said = ""
        while "Serving" not in said:
            said += child.stderr.readline() or pytest.fail(said)
        assert "0% of its experts local" in said and "finishes the install" in said
        child.url = said.partition(" at http")[2].partition("/v1")[0].removeprefix("://")
        body = {"prompt": "Hi", "max_tokens": 100_000, "stream": True, "logit_bias": {0: -100}}
        with asking(child, model="test/granite", **body) as reply:
            reply.readline()
            child.send_signal(signal.SIGTERM)
            assert events_of(reply.read().decode())[-1]["error"]["code"] == "server_stopping"
        assert (child.wait(30), "Traceback" in child.stderr.read()) == (0, False)
    assert any(home.states.iterdir())
