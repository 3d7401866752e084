"""Images in each dialect, through a real server and the vendors' SDKs."""

import base64
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from deltafin.client.engine.vision import Vision
from deltafin.client.server import bodies
from deltafin.client.server.errors import ApiError
from deltafin.client.server.intake import Intake
from deltafin.client.server.openai.chat_input import ChatBody
from support.running import wait_until
from support.serving import CHAT, MESSAGES, RESPONSES, asking, serving, user
from support.vision import (
    HEIC,
    golden_cases,
    golden_checkpoint,
    image_file,
    make_seeing_k3,
    url_of,
)

ONE, TWO = url_of(image_file(seed=1)), url_of(image_file(seed=2))
DIALECTS = CHAT, RESPONSES, MESSAGES


def image(path, url):
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    is_data = url.startswith("data:")
    return {"type": "image", "source": source if is_data else {"type": "url", "url": url}}


def in_dialect(path, messages):
    def part(given):
        if "image_url" in given:
            return image(path, given["image_url"]["url"])
        return given | {"type": "input_text" if path == RESPONSES else "text"}

    return [
        each
        if isinstance(each["content"], str)
        else each | {"content": [*map(part, each["content"])]}
        for each in messages
    ]


def body(path, messages, most=2):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": most}
    return {"messages": messages, "max_tokens": most}


def last_answer(server):
    return next(reversed(server.tracker._kept)).answers[0]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory, server_home):
    with serving(make_seeing_k3(tmp_path_factory.mktemp("seeing")), server_home) as server:
        yield server


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_the_reference_cases_give_their_ids_in_every_dialect(
    shared, tmp_path, server_home, backend
):
    def through(path, messages):
        """The reply's reasoning, and the prompt's length by its usage."""
        if path == CHAT:
            reply = server.sdk.chat.completions.create(
                model=server.name, messages=messages, max_tokens=16, reasoning_effort="low"
            )
            return reply.choices[0].message.reasoning_content, reply.usage.prompt_tokens
        if path == RESPONSES:
            reply = server.sdk.responses.create(
                model=server.name, input=messages, max_output_tokens=16, reasoning={"effort": "low"}
            )
            return reply.output[0].content[0].text, reply.usage.input_tokens
        fields = {"model": server.name, "messages": messages, "thinking": {"type": "adaptive"}}
        fields["output_config"] = {"effort": "low"}
        reply = server.anthropic.messages.create(max_tokens=16, **fields)
        counted = server.anthropic.messages.count_tokens(**fields).input_tokens
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        return reply.content[0].thinking, counted

    with serving(golden_checkpoint(shared, tmp_path), server_home, backend=backend) as server:
        for case in golden_cases(shared):
            assert server.ask("/tokenize", **case["request"])["tokens"] == case["prompt_ids"]
            for path in DIALECTS:
                found = through(path, in_dialect(path, case["request"]["messages"]))
                assert found == (case["greedy_text"], len(case["prompt_ids"])), (path, case["name"])
                wait_until(lambda: not server.tracker._attended)
                assert last_answer(server).prompt_ids == case["prompt_ids"]
                assert last_answer(server).output_ids == case["greedy_ids"]


def test_a_repeated_or_parked_request_is_known_by_its_pixels(seeing):
    def fields(url):
        return body(CHAT, user([image(CHAT, url)])) | {"logprobs": True}

    with seeing.held(), asking(seeing, CHAT, stream=True, **fields(ONE)):
        pass
    wait_until(lambda: seeing.health()["parked"] == 1)
    assert seeing.health()["parked_bytes"] >= len(image_file(seed=1))
    other = seeing.ask(CHAT, **fields(TWO))["choices"]
    assert seeing.health()["parked"] == 1
    first = seeing.ask(CHAT, **fields(ONE))["choices"]
    assert seeing.health()["parked"] == 0 and first != other
    with seeing.held():
        assert [seeing.ask(CHAT, **fields(url))["choices"] for url in (ONE, TWO)] == [first, other]
    assert "Prompt: the image, of 61 by 45 pixels, takes 6 rows." in seeing.notes.informed


def test_text_is_answered_while_images_wait_for_the_hub(seeing, monkeypatch):
    is_back, asked = threading.Event(), []

    def rows(vision, image, real=Vision.rows):
        assert is_back.wait(60)
        return real(vision, image)

    def run(intake, work, *more, real=Intake.run):
        asked.append(work)
        return real(intake, work, *more)

    monkeypatch.setattr(Vision, "rows", rows)
    monkeypatch.setattr(Intake, "run", run)
    with ThreadPoolExecutor(len(DIALECTS)) as threads:
        sent = {path: body(path, user([image(path, ONE)]), 1) for path in DIALECTS}
        waiting = [threads.submit(seeing.post, path, **each) for path, each in sent.items()]
        try:
            wait_until(lambda: len(asked) == 2 * len(DIALECTS))  # Each is parsed, then prepared.
            assert seeing.ask(CHAT, **body(CHAT, user('What is {"type": "image"}?'), 1))
            assert not any(each.done() for each in waiting)
        finally:
            is_back.set()
    assert [each.result().status_code for each in waiting] == [200] * len(DIALECTS)


def test_images_beyond_what_the_queue_may_hold_must_wait_and_text_need_not(seeing, monkeypatch):
    monkeypatch.setattr(seeing.tracker, "limits", replace(seeing.tracker.limits, image_bytes=1))
    first, second = (body(CHAT, user([image(CHAT, url), "Queued"])) for url in (ONE, TWO))
    with seeing.held(), asking(seeing, CHAT, stream=True, **first) as reply:
        assert (reply.status, seeing.post(CHAT, **second).status_code) == (200, 429)
        with asking(seeing, CHAT, stream=True, **body(CHAT, user("Queued"))) as text:
            assert text.status == 200


@pytest.mark.parametrize("is_inside", [True, False], ids=["in the result", "after it"])
@pytest.mark.parametrize("path", DIALECTS)
def test_the_model_sees_an_image_that_a_tool_returns(seeing, path, is_inside):
    shown = [image(path, ONE)]
    content = shown if is_inside else "Shot."
    messages = {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "c", "content": content},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c", "name": "f"},
            {"type": "function_call_output", "call_id": "c", "output": content},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]},
            *user([{"type": "tool_result", "tool_use_id": "c", "content": content}]),
        ],
    }[path]
    seeing.ask(path, **body(path, messages + user(shown) * (not is_inside)))
    wait_until(lambda: not seeing.tracker._attended)
    opening = 'index="1"' if is_inside else 'role="user"'
    written = f"{opening}<|sep|><|media_begin|>image 61x45<|media_content|>{'<|media_pad|>' * 6}<"
    assert written in seeing.last_prompt()


@pytest.mark.parametrize("path", DIALECTS)
def test_a_bad_image_is_refused_by_its_place_and_later_left_out(seeing, path, tmp_path):
    (file := tmp_path / "image.png").write_bytes(image_file())
    place = "input" if path == RESPONSES else "messages"
    bad = {url_of(HEIC): "HEIC", ONE[:-60]: "damaged"}
    bad |= dict.fromkeys((str(file), file.as_uri(), f"{seeing.url}/a.png"), "not a data URL")
    for url, cause in bad.items():
        messages = [*user("Hi"), *user([image(path, url)])]
        reply = seeing.post(path, **body(path, messages))
        assert reply.status_code == 400 and cause in reply.text
        assert f"{place}[1].content[0]" in reply.text
    seeing.ask(path, **body(path, messages + user(path)))
    wait_until(lambda: not seeing.tracker._attended)
    assert "An image was left out" in seeing.last_prompt()
    said = "".join(seeing.notes.informed + seeing.notes.warned)
    assert "a.png" not in said and ONE[30:60] not in said


@pytest.mark.parametrize(
    ("path", "prefill"),
    [(CHAT, ["It is"]), (MESSAGES, ["It is"]), (MESSAGES, ["It", " is"]), (MESSAGES, [""])],
)
@pytest.mark.parametrize("kind", ["image", "document"])
def test_a_prefill_does_not_hide_a_fault_of_the_new_message(seeing, path, prefill, kind):
    part = image(path, url_of(HEIC)) if kind == "image" else {"type": "document"}
    begun = [{"role": "assistant", "content": each} for each in prefill]
    fields = {"continue_final_message": True} if path == CHAT else {}
    reply = seeing.post(path, **body(path, user([part]) + begun), **fields)
    assert reply.status_code == 400 and "messages[0].content[0]" in reply.text
    assert seeing.ask(path, **body(path, user([part]) + user("Go on.") + begun), **fields)


@pytest.mark.parametrize("path", DIALECTS)
def test_every_reply_tells_of_an_image_that_was_left_out(seeing, path):
    fields = body(path, user([image(path, url_of(HEIC))]) + user("What is it?"))
    (warning,) = seeing.ask(path, **fields)["warnings"]
    assert "left out" in warning and "HEIC" in warning
    events = seeing.events(path, **fields)
    told = [event.get("message") or event.get("response") or event for event in events]
    assert [warning] in [each.get("warnings") for each in told]
    assert "warnings" not in seeing.ask(path, **body(path, user([image(path, ONE)])))


@pytest.mark.parametrize("path", DIALECTS)
def test_a_model_without_a_tower_names_one_that_sees(granite, path):
    reply = granite.post(path, **body(path, user([image(path, ONE)])))
    assert reply.status_code == 400 and "such as kimi-k3" in reply.text


def test_such_a_model_reads_the_sentence_for_an_image_as_a_paragraph(granite):
    parts = [
        {"type": "text", "text": "Before"},
        image(MESSAGES, ONE),
        {"type": "text", "text": "!"},
    ]
    granite.ask(MESSAGES, **body(MESSAGES, user(parts) + user("After")))
    wait_until(lambda: not granite.tracker._attended)
    assert "Before\n\n[A part of the type image was left" in granite.last_prompt()
    assert "read.]\n\n!\n\nAfter" in granite.last_prompt()


def test_only_images_may_make_a_body_large(monkeypatch):
    monkeypatch.setattr(bodies, "MOST_BESIDE_IMAGES", 2000)
    url = "data:image/png;base64," + base64.encodebytes(bytes(range(256)) * 40).decode()
    for path in DIALECTS:
        sent = json.dumps({"messages": user([image(path, url)] * 3)}).replace("/", "\\/")
        assert bodies.read_body(sent.encode(), ChatBody).messages
    for text in ("a" * 2000, [url, "a " * 1000]):
        with pytest.raises(ApiError, match="Beside its images"):
            bodies.read_body(json.dumps({"messages": user(text)}).encode(), ChatBody)


@pytest.mark.parametrize(("text", "copies"), [("😀", 1.2), ("😀\ud83d", 3.5)], ids=["sound", "cut"])
def test_a_body_of_photos_is_read_with_few_copies(text, copies):
    photos = [image(CHAT, url_of(bytes([n]) * 1_000_000)) for n in range(8)]
    sent = json.dumps({"messages": user([text, *photos])}, ensure_ascii=False)
    data = sent.encode(errors="backslashreplace")
    tracemalloc.start()
    try:
        (spec,) = bodies.read_body(data, ChatBody).specs()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(spec.messages[0]["content"]) == 9 and peak < copies * len(data)
