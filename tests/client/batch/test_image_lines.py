"""Which lines with images a batch takes as done, and which it leaves for its next run."""

import json

import pytest

from deltafin.client.batch.input import read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch
from deltafin.client.engine.vision import Vision
from deltafin.tiers.errors import InputError, StoreError
from support.image_chats import LARGE, ONE, TWO, ask, batch_line, user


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
