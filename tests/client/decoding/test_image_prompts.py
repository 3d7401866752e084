"""Images on their way from a message to the model's rows, and the keys that tell them apart."""

import base64
import io
import json
import shutil
import threading

import numpy as np
import PIL.Image
import pytest

from deltafin.client import load
from deltafin.client.decoding.token_picker import TokenPicker
from deltafin.client.engine.vision import Vision
from deltafin.client.images.files import MOST_IMAGES
from deltafin.client.requests.builder import Request
from deltafin.client.requests.openai_fields import chat_spec
from deltafin.client.requests.spec import ContextError
from deltafin.client.saved import prompts
from deltafin.client.text.image_parts import PlacedImage, ShownImage
from deltafin.tiers.errors import BudgetError, InputError, StoreError
from support.draft_models import make_dspark
from support.drafting import Eager, Scripted, knowing
from support.image_chats import LARGE, ONE, TWO, ask, user
from support.internals import engine_of, shared_of
from support.k31 import make_k31
from support.prompts import after_layers, drain, in_short_chunks, submit
from support.running import Notes, catalog_of, slots
from support.vision import (
    HEIC,
    add_tower,
    golden_cases,
    golden_checkpoint,
    image_file,
    image_part,
    picture,
    saved,
)

OFF = {"draft": "off", "saved_state": "off"}


def result(reply):
    """With the logprobs, since a tiny model may give the same tokens for another image."""
    return reply.output_ids, reply.logprobs


def prepared(model, *messages):
    return model.prepare(chat_spec(messages, "off", max_new=3, logprobs=3))


def opened(folder, **options):
    return load(folder, observer=Notes(), **OFF | options)


@pytest.fixture
def model(plain):
    """It saves no state, so it says what a request gives by itself."""
    return plain("seeing")


@pytest.fixture
def encoded(monkeypatch):
    """The files that go into the tower."""
    files = []

    def encode(vision, image, real=Vision.encode):
        files.append(image.data)
        return real(vision, image)

    monkeypatch.setattr(Vision, "encode", encode)
    return files


@pytest.fixture
def golden(shared, tmp_path, monkeypatch):
    """The reference model, and a check that it gives each case's ids and logits."""
    expected, seen = np.load(shared / "vision" / "tiny-golden.npz"), []

    def choose(picker, logits, real=TokenPicker.choose):
        seen.append(logits.copy())
        return real(picker, logits)

    def check(model, before=lambda case: None):
        replies = []
        for case in golden_cases(shared):
            before(case)
            seen.clear()
            replies.append(model.chat(case["request"]["messages"], effort="low", max_new=16))
            assert replies[-1].finish().prompt_ids == case["prompt_ids"]
            assert replies[-1].output_ids == case["greedy_ids"], case["name"]
            np.testing.assert_allclose(seen, expected[f"{case['name']}_logits"], rtol=0, atol=1e-3)
        return replies

    monkeypatch.setattr(TokenPicker, "choose", choose)
    return golden_checkpoint(shared, tmp_path / "golden"), check


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_the_reference_cases_give_their_ids_and_logits_also_from_saved_state(
    golden, home, encoded, backend
):
    folder, check = golden
    options = {"backend": backend, "saved_state": "1GB"}

    def check_saved(model):
        encoded.clear()
        assert all(each.stats.cached_tokens == len(each.prompt_ids) - 1 for each in check(model))
        assert not encoded

    with opened(folder, **options) as model:
        check(model)
        check_saved(model)
    with opened(folder, **options) as model:
        check_saved(model)
        assert not engine_of(model).vision.is_loaded


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_the_reference_cases_hold_in_a_whole_prompt_pass_with_wrong_drafts(
    golden, home, monkeypatch, backend
):
    folder, check = golden
    monkeypatch.setenv("DELTAFIN_PROMPT_MEMORY", "0")

    def draft_wrongly(case):
        sequence = case["prompt_ids"] + case["greedy_ids"]
        shared_of(model).drafter = knowing(sequence, lambda place: True, taps=(1,))

    with opened(
        folder, backend=backend, memory=slots(folder, len(catalog_of(folder)) // 2)
    ) as model:
        shared_of(model).lengths = Eager()
        replies = check(in_short_chunks(model, 31), draft_wrongly)
        assert any("layer by layer" in text for text in model.observer.informed)
    assert all(each.stats.drafted and not each.stats.accepted for each in replies)


def test_an_image_that_chunks_cut_or_that_stands_twice_is_encoded_once(model, encoded):
    message = user(LARGE, "and", ONE, LARGE)
    expected, most = ask(model, message, routes=True), engine_of(model).backend.most_rows
    encoded.clear()
    try:
        cut = ask(in_short_chunks(model, 17), message, routes=True)
    finally:
        in_short_chunks(model, most)
    assert result(cut) == result(expected) and encoded == [LARGE, ONE]
    np.testing.assert_array_equal(cut.routes.ids, expected.routes.ids)


def test_requests_that_share_passes_each_see_their_own_image(model, encoded):
    messages = [user(ONE), user("Hi"), user(TWO), user("Again", ONE)]
    expected = [result(ask(model, each)) for each in messages]
    encoded.clear()
    replies = [model.chat([each], max_new=3, effort="off", logprobs=3) for each in messages]
    assert [result(each.finish()) for each in replies] == expected
    assert expected[0] != expected[2] and sorted(encoded) == sorted([ONE, TWO])
    assert not shared_of(model).encodings


def test_a_drafted_or_spelled_or_raw_pad_is_a_plain_token(model, encoded):
    controls = model.tokenizer.controls
    pad = controls["<|media_pad|>"]
    text = "<|media_begin|><|media_pad|><|kimi_image_placeholder|>"
    expected = ask(model, user(text, ONE))
    assert expected.prompt_ids.count(pad) == 6
    assert expected.prompt_ids.count(controls["<|media_begin|>"]) == 1
    raw = model.complete(expected.prompt_ids, max_new=3, logprobs=3).finish()
    assert result(raw) != result(expected) and encoded == [ONE]
    shared_of(model).lengths, shared_of(model).drafter = Eager(), Scripted(lambda _: [pad] * 3)
    assert result(ask(model, user(text, ONE))) == result(expected)


def test_an_open_file_or_an_array_is_refused_with_what_to_pass(model):
    for source in (io.BytesIO(ONE), np.zeros((9, 9, 3), np.uint8)):
        with pytest.raises(InputError, match=f"type {type(source).__name__}: pass bytes, a Path"):
            ask(model, user({"type": "image", "image": source}))


def test_a_program_may_pass_bytes_a_path_or_one_of_pillows_images(model, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # As from a phone that was held upright.
    for data in (saved(picture(), "JPEG", exif=exif), saved(picture(mode="P"), transparency=0)):
        (path := tmp_path / "file").write_bytes(data)
        expected = result(ask(model, user(data)))
        for given in (data, path, PIL.Image.open(io.BytesIO(data))):
            assert result(ask(model, user({"type": "image", "image": given}))) == expected
    for given, cause in [(str(path), "not a data URL"), (tmp_path / "no", "No such file")]:
        with pytest.raises(InputError, match=cause):
            ask(model, user({"type": "image", "image": given}))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (HEIC, "HEIC"),
        (ONE[:-40], "damaged"),
        ({"type": "image_url", "image_url": {"url": "photo.png"}}, "not a data URL"),
        ({"type": "image_url"}, "send the file itself"),
    ],
    ids=["heic", "cut", "path", "none"],
)
def test_a_bad_image_is_refused_when_new_and_left_out_of_a_history(model, part, cause):
    with pytest.raises(InputError, match=rf"messages\[0\].content\[1\]: .*{cause}"):
        prepared(model, user("Look", part))
    request = prepared(model, user("Look", part), user(ONE))
    assert "LookAn image was left out" in model.vocabulary.text_of(request.prompt).replace("[", "")
    assert [each.image.file.data for each in request.images] == [ONE]


def test_results_show_their_images_in_place_in_the_order_of_the_calls(model):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    mcp = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(ONE).decode()}
    request = prepared(
        model,
        {"role": "assistant", "tool_calls": calls, "content": [image_part(TWO)]},
        {"role": "tool", "tool_call_id": "b", "content": [{"rows": 1}, image_part(LARGE)]},
        {"role": "tool", "tool_call_id": "a", "content": mcp},
    )
    found = [(each.image.file.data, each.end - each.start) for each in request.images]
    assert found == [(ONE, 6), (LARGE, 48)]
    pad, text = model.tokenizer.id_of("<|media_pad|>"), model.vocabulary.text_of(request.prompt)
    pads = [place for place, token in enumerate(request.prompt) if token == pad]
    assert pads == [place for each in request.images for place in range(each.start, each.end)]
    assert '{"rows": 1}<|media_begin|>image 200x150' in text and "iVBOR" not in text


def test_a_tools_own_entries_of_the_type_image_stay_text(model):
    found = [{"type": "image", "url": "cat.png"}, {"type": "video", "url": "cat.mp4"}]
    request = prepared(model, {"role": "tool", "content": found})
    assert json.dumps(found) in model.vocabulary.text_of(request.prompt)


def test_too_many_images_or_rows_are_refused_before_any_work(model, encoded):
    with pytest.raises(InputError, match=f"may have {MOST_IMAGES}"):
        prepared(model, user(*[HEIC] * (MOST_IMAGES + 1)))
    huge = image_part(saved(PIL.Image.new("1", (2800, 2800))))
    with pytest.raises(ContextError, match="smaller images, which now take"):
        prepared(model, user(*[huge] * (model.info.context // 10_000 + 1)))
    assert not encoded


def test_an_image_that_cannot_fit_is_refused_after_its_cost_is_said(model, encoded, monkeypatch):
    monkeypatch.setattr(Vision, "memory", lambda vision, image: 1 << 50)
    model.observer.informed.clear()
    with pytest.raises(BudgetError, match="no room"):
        model.chat([user(ONE, LARGE)])
    assert model.observer.informed == [
        "Prompt: image 1 of 2, of 61 by 45 pixels, takes 6 rows.",
        "Prompt: image 2 of 2, of 200 by 150 pixels, takes 48 rows.",
    ]
    assert not encoded and ask(model, user("Text needs no room for a tower.")).output_ids


@pytest.mark.parametrize("order", ["park", "cancel"])
def test_an_encoding_stops_between_steps_and_holds_up_nobody(model, monkeypatch, order):
    expected, steps = ask(model, user(LARGE)), []

    def encode(vision, image, real=Vision.encode):
        for step in range(1, 4):
            steps.append(step)
            if step == 2:
                getattr(generation, order)()
            yield step / 4
        return (yield from real(vision, image))

    monkeypatch.setattr(Vision, "encode", encode)
    model.observer.steps.clear()
    generation = model.submit(prepared(model, user(LARGE)))
    drain(model)
    assert steps == [1, 2] and ask(model, user("Hi")).output_ids and steps == [1, 2]
    shown = [done for label, done, _ in model.observer.steps if label == "Encoding the image"]
    assert shown == [0.25, 0.5, 1]
    generation.resume()
    drain(model)
    if order == "park":
        assert steps == [1, 2, 3] and result(generation.answer) == result(expected)
    else:
        assert generation.answer.finish_reason == "interrupt" and not shared_of(model).encodings


def test_a_newcomer_is_answered_while_an_image_is_encoded(model, monkeypatch):
    others = []

    def encode(vision, image, real=Vision.encode):
        others.append(submit(model, [5, 6]))
        for _ in range(1_000_000):
            if others[0].is_over:
                return (yield from real(vision, image))
            yield 0.5
        raise AssertionError("The other request had no turn.")

    monkeypatch.setattr(Vision, "encode", encode)
    monkeypatch.setattr("deltafin.client.decoding.fair_share.LEAD_S", 0)
    assert ask(model, user(ONE)).output_ids and others[0].answer.output_ids


@pytest.mark.slow
def test_the_towers_download_holds_up_nobody_and_is_tried_again(seeing, home, monkeypatch):
    fails = threading.Event()

    def fetch(vision):
        fails.wait(30)
        raise StoreError("The hub is away.")

    with opened(seeing) as model:
        with monkeypatch.context() as patch:
            patch.setattr(Vision, "fetch", fetch)
            patch.setattr("deltafin.client.decoding.fair_share.LEAD_S", 0)
            reply = model.chat([user(ONE)], max_new=1)
            assert ask(model, user("Hi")).output_ids and not reply.finish_reason
            fails.set()
            with pytest.raises(StoreError, match="away"):
                reply.finish()
        plan, vision = engine_of(model).memory_plan, engine_of(model).vision
        before = plan._resident
        assert ask(model, user(ONE)).output_ids and plan._resident == before + vision.size
    assert not vision.is_loaded  # A program may keep a closed model.


@pytest.mark.slow
@pytest.mark.parametrize("is_k31", [False, True], ids=["K3 with DSpark", "K3.1"])
def test_saved_state_spares_an_earlier_image_and_never_serves_another(
    seeing, is_k31, home, tmp_path, encoded
):
    folder = add_tower(make_k31(tmp_path / "k31")) if is_k31 else seeing
    draft = "ngram" if is_k31 else make_dspark(tmp_path / "dspark", folder)
    dots = [image_file((9, 9), seed) for seed in (1, 2)]
    later = user(LARGE), {"role": "assistant", "content": "So."}, user("And?", ONE)
    chats = [[user(each, "What?")] for each in (ONE, TWO, *dots)] + [later[:1], later]
    with opened(folder) as model:
        expected = [result(ask(model, *each)) for each in chats]
    assert expected[0] != expected[1] and expected[2] != expected[3]
    with opened(folder, saved_state="1GB", draft=draft) as model:
        shared_of(model).lengths = Eager()
        encoded.clear()
        replies = [ask(model, *each) for each in chats]
        assert list(map(result, replies)) == expected
        assert encoded == [ONE, TWO, *dots, LARGE, ONE]
        assert replies[2].prompt_ids == replies[3].prompt_ids
        assert replies[-1].stats.cached_tokens >= len(replies[-2].prompt_ids) - 1
        opening = prepared(model, *chats[0]).images[0].opening
        raw = model.complete(replies[0].prompt_ids, max_new=1).finish()
        assert raw.stats.cached_tokens <= opening and not model.observer.warned


@pytest.mark.slow
def test_a_request_waits_for_anothers_prefix_only_if_the_image_is_the_same(seeing, home):
    with opened(seeing, saved_state="1GB") as model:
        text = "A question that is long enough to wait for. " * 4
        first, same, other = (model.submit(prepared(model, user(i, text))) for i in (ONE, ONE, TWO))
        model.step()
        assert first.step and other.step and not same.step
        drain(model)
    assert result(first.answer) == result(same.answer) != result(other.answer)


@pytest.mark.slow
@pytest.mark.parametrize("slot_count", [12, None], ids=["whole", "chunks"])
def test_a_prompt_that_was_cut_off_goes_on_only_with_its_own_image(
    model, seeing, home, monkeypatch, encoded, slot_count
):
    other = image_file((200, 150), 4)
    expected = [result(ask(model, user(each))) for each in (other, LARGE)]
    monkeypatch.setattr(prompts, "EVERY_S", 0)
    options = {"saved_state": "1GB", "memory": slot_count and slots(seeing, slot_count)}
    with opened(seeing, **options) as first, monkeypatch.context() as patch:
        request = prepared(in_short_chunks(first, 24), user(LARGE))
        image = request.images[0]

        def cut(generation):
            within = image.start < generation.answer.read_tokens < image.end
            if generation.step.layer == 2 and (slot_count or within):
                generation.cancel()

        after_layers(patch, first, cut)
        generation = first.submit(request)
        drain(first)
        assert generation.answer.finish_reason == "interrupt"
    encoded.clear()
    with opened(seeing, **options) as second:
        in_short_chunks(second, 24)
        assert [result(ask(second, user(each))) for each in (other, LARGE)] == expected
        assert sum("going on after layer 2" in text for text in second.observer.informed) == 1
    assert encoded == ([other] if slot_count else [other, LARGE])


@pytest.mark.slow
def test_another_tower_or_other_settings_reuse_no_row(seeing, home, tmp_path, encoded):
    folder = shutil.copytree(seeing, tmp_path / "model")
    config = folder / "preprocessor_config.json"

    def other_mean():
        settings = json.loads(config.read_text())
        settings["media_proc_cfg"]["image_mean"] = [0.25] * 3
        config.write_text(json.dumps(settings))

    def other_weights():
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        shard = folder / index["mm_projector.post_norm.weight"]
        shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))

    found = []
    for change in (lambda: None, other_mean, other_weights):
        change()
        with opened(folder, saved_state="1GB") as model:
            found.append(result(ask(model, user(ONE))))
    assert found[0] != found[1] != found[2] and encoded == [ONE] * 3


def test_keys_differ_from_an_images_first_marker_on_and_are_the_ids_of_text():
    def keys(key):
        images = [PlacedImage(ShownImage(None, 1, key), 2, 9)] if key else []
        return Request(list(range(12)), None, None, images=images).keys

    assert keys(None) == list(range(12))
    for other in (keys(b"b"), keys(None)):
        assert [n for n in range(12) if keys(b"a")[n] != other[n]] == list(range(2, 9))
