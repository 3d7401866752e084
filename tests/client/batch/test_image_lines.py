"""Lines with images: which a batch takes as done, which it leaves, and what it tells of them."""

import json

import pytest

from deltafin.client import load
from deltafin.client.batch.input import read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch
from deltafin.client.engine.vision import Vision
from deltafin.tiers.errors import InputError, StoreError
from support.image_chats import LARGE, ONE, TWO, ask, batch_line, user
from support.running import Notes
from support.vision import HEIC, image_file, image_part


def run_batch(model, out, *lines):
    with Results(out, "model") as results:
        read, _ = read_lines("\n".join(lines).encode(), "in.jsonl")
        Batch(model, results, {}).run([it for it in read if it.key not in results.errors], 8)
    return [json.loads(each) for each in out.read_text().splitlines()]


def test_a_batch_knows_a_line_by_its_pixels_and_its_answers_by_their_tower(plain, tmp_path):
    model = plain("seeing")
    out, named = tmp_path / "out.jsonl", batch_line({"type": "image", "image": __file__})
    run_batch(model, out, named, batch_line(ONE))
    refused, *results = run_batch(model, out, batch_line(TWO), batch_line(ONE), named)
    assert "not a data URL" in refused["error"] and len(results[0]["key"]) > 64
    expected = [ask(model, user(it)).logprobs[0].logprob for it in (ONE, TWO)]
    assert [each["logprobs"][0]["logprob"] for each in results] == expected
    out.write_text(out.read_text().replace(model.tower_edition, "earlier"))
    assert "tower" not in run_batch(model, out, batch_line("Text goes on."))[-1]
    with pytest.raises(InputError, match="another vision tower"):
        run_batch(model, out, batch_line(LARGE))


def test_a_batch_leaves_an_image_for_its_next_run_while_the_store_fails(
    plain, tmp_path, monkeypatch
):
    def rows(vision, image):
        raise StoreError("The hub is away.")

    model = plain("seeing")
    out, lines = tmp_path / "out.jsonl", (batch_line(ONE), batch_line("Text"))
    with monkeypatch.context() as patch:
        patch.setattr(Vision, "rows", rows)
        assert [each["line"] for each in run_batch(model, out, *lines)] == [2]
    assert [each["line"] for each in run_batch(model, out, *lines)] == [2, 1]


def test_an_image_that_is_left_out_is_told_by_its_line_and_in_its_result(home, seeing, tmp_path):
    def line(image, role, **fields):
        messages = [
            {"role": "user", "content": [image_part(image)]},
            {"role": role, "content": "A"},
        ]
        return json.dumps({"messages": messages, "max_new": 1} | fields)

    given = [line(image_file(), "user"), line(HEIC, "user")]
    given.append(line(HEIC, "assistant", continue_final_message=True))
    lines, _ = read_lines("\n".join(given).encode(), "in")
    notes, out = Notes(), tmp_path / "out.jsonl"
    with load(seeing, observer=notes) as model, Results(out, "k3") as done:
        Batch(model, done, {}).run(lines, 1)
    sound, followed, prefilled = map(json.loads, out.read_text().splitlines())
    (warning,) = followed["warnings"]
    assert "HEIC" in warning and f"Line 2: {warning}" in notes.warned
    assert "warnings" not in sound and "HEIC" in prefilled["error"]
