"""One server for every installed model: names, loading, memory and unloading."""

import asyncio
import contextlib
import json
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection

import psutil
import pytest

from deltafin.client import ExpertStore, Model, load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.decoding.generation import Generation
from deltafin.client.mlx_lock import waiting
from deltafin.client.server import models
from deltafin.client.server.listing import listing, named, settings_for_other
from deltafin.client.server.openai.chat_input import TextBody
from deltafin.client.server.tracker import Subscriber
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.installed.names import InstalledModel, installed_models
from support.checkpoints import make_family, make_granite
from support.installing import install_folder
from support.internals import engine_of
from support.running import slots, wait_until
from support.serving import CHAT, MESSAGES, TEXT, asking, serving, user


def install(model, home):
    """As any first use does. Gives the name by which the server lists a folder."""
    ExpertStore.connect(model, home=home.root).close()
    return getattr(model, "name", model)


def text(server, model=None, **body):
    body = {"prompt": "Once", "max_tokens": 8} | body
    return server.ask(TEXT, model=model, **body)["choices"][0]["text"]


def listed(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def said(server, words):
    return sum(words in line for line in server.notes.informed)


def unload_idle(server):
    server.models.limits = replace(server.models.limits, idle_s=0)


@pytest.fixture
def both(tiny_granite, tiny_k3, server_home):
    """Granite is the default, and K3 is not loaded."""
    install(tiny_k3, server_home)
    with serving(tiny_granite, server_home, draft="off", saved_state="off") as server:
        yield server


@pytest.mark.slow
@pytest.mark.linux  # On a GPU, sharing a pass changes the last bits.
def test_a_named_model_is_loaded_once_and_answers_as_it_does_alone(both, tiny_k3, library):
    name, prompts = tiny_k3.name, [f"Prompt {n} " * 9 for n in range(3)]
    assert next(iter(listed(both))) == both.name and not listed(both)[name]["loaded"]
    assert listed(both)[name]["max_model_len"] == library.info.context

    def logprobs(model, prompt, stop):
        reply = both.ask(TEXT, model=model, prompt=prompt, max_tokens=20, logprobs=0, stop=stop)
        assert reply["model"] == model
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    # A stop that never comes makes it another request, which is not answered from memory.
    right = [logprobs(both.name, prompt, "never") for prompt in prompts]
    for prompt in prompts:
        reply = library.complete(prompt, max_new=20, logprobs=0).finish()
        right.append([each.logprob for each in reply.logprobs])
    asked = [(model, prompt, "not ever") for model in (both.name, name) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(logprobs, *zip(*asked, strict=True))) == right
        again = [(model, prompt, "nor now") for model, prompt, _ in asked]
        assert list(pool.map(logprobs, *zip(*again, strict=True))) == right
    assert said(both, f"Loading {name}") == 1 and listed(both)[name]["loaded"]
    assert "deltafin_generated_tokens_total 300.0" in both.http.get("/metrics").text


@pytest.mark.slow
def test_counting_and_tokenizing_use_the_named_model(both, tiny_k3, k3):
    name, chat = tiny_k3.name.upper(), {"messages": user("Hi")}
    for path in ("/tokenize", f"{MESSAGES}/count_tokens"):
        assert both.ask(path, model=name, **chat) == k3.ask(path, **chat) != both.ask(path, **chat)
    info = both.http.get("/tokenizer_info", params={"model": name}).json()
    assert info == k3.http.get("/tokenizer_info").json() != both.http.get("/tokenizer_info").json()
    assert both.ask(CHAT, model="deltafin-kimi-k3", max_tokens=1, **chat)["model"] == both.name
    assert both.post(TEXT, model=str(tiny_k3), prompt="Hi").status_code == 404
    assert both.http.get(f"/v1/models/{tiny_k3}").status_code == 404
    assert asyncio.run(both.models.find(str(tiny_k3))).thinks


@pytest.fixture
def may_load(both, monkeypatch):
    """No further model loads until it is set."""
    event, load_with = threading.Event(), models.load_with

    def slow(*args, **options):
        with waiting():
            assert event.wait(60)
        return load_with(*args, **options)

    monkeypatch.setattr(models, "load_with", slow)
    yield event
    event.set()


@pytest.mark.slow
def test_requests_that_wait_for_a_load_are_held_to_the_queue(both, tiny_k3, may_load):
    both.models.limits = replace(both.models.limits, parallel=1, queue=1)
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(text, both, tiny_k3.name, prompt=each) for each in "AB"]
        wait_until(lambda: both.health()["queued"] == 2)
        refused = both.http.post(TEXT, json={"model": tiny_k3.name, "prompt": "C"}, timeout=20)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "30")
        assert both.health()["queued"] == 2 and text(both)
        may_load.set()
        assert all(each.result() for each in answers)


@pytest.mark.slow
def test_a_load_outlasts_its_client_and_holds_up_no_other_model(both, tiny_k3, may_load):
    with contextlib.closing(HTTPConnection(both.url.removeprefix("http://"))) as connection:
        connection.request("POST", TEXT, json.dumps({"model": tiny_k3.name, "prompt": "Hi"}))
        wait_until(lambda: both.health()["queued"] == 1)
    wait_until(lambda: both.health()["queued"] == 0)  # Or its retries would fill the queue.
    assert text(both)
    may_load.set()
    wait_until(lambda: both.loaded(tiny_k3.name))
    assert text(both, tiny_k3.name) and said(both, f"Loading {tiny_k3.name}") == 1


@pytest.mark.slow
def test_an_idle_model_is_unloaded_and_freed_but_not_one_with_parked_work(both, tiny_k3):
    name, body = tiny_k3.name, {"prompt": "Parked", "max_tokens": 5}
    first = text(both, name)
    engine = weakref.ref(engine_of(both.loaded(name).served.model))
    with both.held(name):
        with asking(both, model=name, stream=True, **body):
            assert text(both)
        wait_until(lambda: both.health()["parked"] == 1)
    unload_idle(both)
    tidyings, tracker = [], both.loaded(name).tracker
    tracker.tidy = lambda: tidyings.append(None)
    wait_until(lambda: len(tidyings) > 1)
    assert both.loaded(name)
    del tracker.tidy, tracker
    assert text(both, name, **body)
    wait_until(lambda: not engine())
    assert [card["id"] for card in listed(both).values() if card["loaded"]] == [both.name]
    assert text(both, name) == first


@pytest.mark.slow
def test_a_model_that_does_not_fit_replaces_an_idle_one_but_never_a_busy_one(
    home, tiny_granite, tmp_path
):
    folder = make_granite(tmp_path / "other", seed=1)
    with serving(tiny_granite, home, memory=slots(tiny_granite, 3)) as server:
        first, body = text(server), {"prompt": "Parked", "max_tokens": 5}
        with server.held():
            with asking(server, stream=True, **body), pytest.raises(BudgetError):
                load(folder, home=home.root)  # Which installs it.
            wait_until(lambda: server.health()["parked"] == 1)
        refused = server.post(TEXT, model="other", prompt="Hi")
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (503, "out_of_memory")
        assert f"no room beside {server.name}" in error["message"]
        assert text(server, **body) and text(server, "other") != first
        assert not server.loaded() and server.health()["status"] == "ok"
        assert next(iter(listed(server))) == server.name
        assert text(server) == first and not server.loaded("other")


@pytest.mark.slow
def test_a_gpu_with_its_own_memory_holds_one_model_at_a_time(
    tiny_granite, tiny_k3, server_home, monkeypatch
):
    monkeypatch.setattr(Model, "fills_its_gpu", True)
    name = install(tiny_k3, server_home)
    with serving(tiny_granite, server_home) as server:
        assert text(server, name) and not server.loaded()


@pytest.mark.slow
def test_a_server_stops_without_waiting_for_a_load(tiny_granite, tiny_k3, server_home, monkeypatch):
    def endless(*_, **__):
        while True:
            with waiting():
                time.sleep(0.01)

    name = install(tiny_k3, server_home)
    with serving(tiny_granite, server_home) as server, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(models, "load_with", endless)
        reply = pool.submit(server.post, TEXT, model=name, prompt="Hi")
        wait_until(lambda: said(server, f"Loading {name}"))
        server.server.should_exit = True
        assert reply.result().json()["error"]["code"] == "server_stopping"


@pytest.mark.slow
def test_a_prompt_that_needs_the_memory_unloads_an_idle_model(both, tiny_k3, monkeypatch):
    admit = Generation.admit

    def only_alone(self, others):
        if both.loaded(tiny_k3.name):
            raise BudgetError("There is no room.")
        admit(self, others)

    assert text(both, tiny_k3.name)
    monkeypatch.setattr(Generation, "admit", only_alone)
    assert text(both) and said(both, f"Unloading {tiny_k3.name}, since {both.name} needs") == 1


@pytest.mark.slow
def test_a_prompt_that_can_never_fit_unloads_no_model_and_ends_no_parked_work(
    both, tiny_k3, monkeypatch
):
    assert text(both, tiny_k3.name)
    with both.held():
        with asking(both, stream=True, prompt="Parked", max_tokens=5):
            pass
        wait_until(lambda: both.health()["parked"] == 1)
    plan = both.engine.memory_plan
    huge = replace(plan.footprint, per_position=psutil.virtual_memory().total)
    monkeypatch.setattr(plan, "footprint", huge)
    (failed,) = both.events(TEXT, prompt="Too long")
    assert failed["error"]["code"] == "out_of_memory"
    assert both.loaded(tiny_k3.name) and both.health()["parked"] == 1


@pytest.mark.slow
def test_an_idle_models_memory_counts_as_room_for_a_prompt(both, tiny_k3, monkeypatch):
    assert text(both, tiny_k3.name)
    plan, total = both.engine.memory_plan, psutil.virtual_memory().total
    monkeypatch.setattr(Model, "size", 10_000 * total)
    monkeypatch.setattr(plan, "footprint", replace(plan.footprint, per_position=total))
    both.events(TEXT, prompt="Too long")
    assert said(both, f"Unloading {tiny_k3.name}, since {both.name} needs") == 1


@pytest.mark.slow
def test_a_model_that_is_broken_or_partly_set_up_is_refused_and_downloads_no_weight(
    home, hub, tiny_granite, tmp_path
):
    hub.publish("test/begun", tiny_granite)
    with serving(tiny_granite, home) as server:
        assert list(listed(server)) == [server.name]
        install("test/begun", home)
        install(gone := shutil.copytree(tiny_granite, tmp_path / "gone"), home)
        shutil.rmtree(gone)
        assert list(listed(server)) == [server.name, "gone", "test/begun"]
        asked = len(hub.requests)
        for name, words in ("test/begun", "deltafin setup test/begun"), ("gone", str(gone)):
            reply = server.post(TEXT, model=name, prompt="Hi")
            assert reply.status_code == 503 and words in reply.json()["error"]["message"]
        assert len(hub.requests) == asked
        assert text(server) and server.health()["status"] == "ok"


@pytest.mark.slow
def test_a_model_whose_folder_has_changed_is_loaded_anew_after_it_fails(
    home, tiny_granite, tmp_path
):
    name = install(folder := shutil.copytree(tiny_granite, tmp_path / "other"), home)
    with serving(tiny_granite, home, saved_state="off") as server:
        right = text(server, prompt="Twice")
        assert text(server, name)
        for file in folder.glob("*.safetensors"):
            os.utime(file, (1, 1))
        stop_daemon(home)  # Its cache could still answer.
        assert "changed" in server.post(TEXT, model=name, prompt="Hi", stream=True).text
        assert text(server, name, prompt="Twice") == right


def test_a_model_is_listed_with_its_own_context_before_it_is_loaded(home, tmp_path):
    install_folder(home, make_family(tmp_path / "linear", "kimi_linear", model_max_length=777))
    assert listing("test/default", installed_models(home))[1].context == 777


def test_what_is_meant_for_the_default_model_is_not_asked_of_others(home):
    flags = {"draft": "granite", "spine": "int8", "store": "tcp://studio:1", "effort": "low"}
    other = settings_for_other(load_settings(**flags), "test/other")
    assert (other.draft, other.spine, other.store, other.effort) == ("auto", "auto", None, "low")
    plain = settings_for_other(load_settings(draft="off", spine="original"), "test/other")
    assert (plain.draft, plain.spine) == ("off", "original")


def test_the_default_keeps_its_name_and_a_namesake_can_still_be_reached(tmp_path):
    installed = [InstalledModel("tiny", "/b/tiny", "granite", "abcdef0123456789", tmp_path)]
    found = listing("tcp://studio:7433/Tiny", installed)
    assert [each.name for each in found] == ["Tiny", "tiny-abcdef"]
    names = "tiny", "tiny-abcdef", "/b/tiny", "/b/TINY", "/b/../b/tiny"
    assert [named(name, found, installed) for name in names] == [*found, found[1], None, None]


def test_sampling_settings_fill_only_what_a_request_leaves_out(k3, library, monkeypatch):
    settings = replace(k3.models.settings, temperature=1.5, top_k=3, system="Not for the API.")
    monkeypatch.setattr(k3.models, "settings", settings)

    def right(**options):
        return library.complete("Once", max_new=8, seed=4, **options).finish().text

    assert text(k3, seed=4) == right(temperature=1.5, top_k=3) != right()
    assert text(k3, seed=4, top_k=0) == right(temperature=1.5)
    assert text(k3, seed=4, temperature=0) == right()
    k3.ask(CHAT, messages=user("Hi"), max_tokens=1)
    assert "API" not in k3.last_prompt()


def attend(server, resume, is_enough, gives_up=False):
    """As the page does."""
    body = TextBody.read({"prompt": "Attended", "max_tokens": 9})
    specs = [replace(spec, options=replace(spec.options, resume=resume)) for spec in body.specs()]

    async def run():
        subscriber = Subscriber(wants_tokens=True, gives_up=gives_up)
        with server.tracker.attending(server.served.prepare(body, specs), subscriber) as tracked:
            while not is_enough(tracked):
                await subscriber.news.wait()
                subscriber.news.clear()
            return tracked

    return asyncio.run_coroutine_threadsafe(run(), server.loop).result(60)


def test_a_request_goes_on_from_its_own_tokens(k3, library):
    right = library.complete("Attended", max_new=9, resume=[70, 71]).finish().output_ids
    tracked = attend(k3, [70, 71], lambda tracked: tracked.is_done)
    assert tracked.answers[0].output_ids == right and right[:2] == [70, 71]


def test_an_attendant_that_gives_up_ends_its_work_without_parking_it(k3):
    left, parked = said(k3, "A client left"), k3.health()["parked"]
    with k3.held():
        tracked = attend(k3, [72], lambda _: True, gives_up=True)
    wait_until(lambda: tracked.answers[0].finish_reason == "interrupt")
    assert (said(k3, "A client left"), k3.health()["parked"]) == (left, parked)
