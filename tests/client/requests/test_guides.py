"""Grammars together with the options that also decide tokens."""

import json

import pytest

from deltafin.client import load
from deltafin.client.decoding import token_picker
from support.checkpoints import make_family
from support.internals import engine_of
from support.serving import user

FORMAT = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
THOUGHTS = {
    "kimi_k3": "世界",
    "qwen3_moe": "<think>\n世界",
    "gpt_oss": "<|channel|>analysis<|message|>世界",
}


@pytest.mark.parametrize("family", THOUGHTS)
def test_a_thinking_budget_that_ends_inside_a_character_or_a_tag_still_gives_json(
    family, common_home, tiny_k3, tmp_path, monkeypatch
):
    folder = tiny_k3 if family == "kimi_k3" else make_family(tmp_path, family)
    with load(folder, home=common_home.root, draft="off") as model:
        ids, sample = (
            engine_of(model).tokenizer.encode_markup(THOUGHTS[family]),
            token_picker.sample,
        )

        def scripted(logits, temperature, top_p, seed, place):
            if place < len(ids) and logits[ids[place]] > -1e30:
                return ids[place]
            return sample(logits, temperature, top_p, seed, place)

        monkeypatch.setattr(token_picker, "sample", scripted)
        for budget in range(len(ids) + 1):
            options = {"response_format": FORMAT, "think_budget": budget, "max_new": 80}
            reply = model.chat(user("Well?"), **options).finish()
            assert json.loads(reply.text) in ("yes", "no")
            assert "世界".startswith(reply.reasoning)


def test_a_resumed_answer_keeps_its_grammar_and_its_penalties(plain):
    model = plain("tiny_granite")
    options = {"response_format": {"type": "json_object"}, "frequency_penalty": 2, "max_new": 20}
    whole = model.chat(user("Go"), **options).finish().output_ids
    assert model.chat(user("Go"), resume=whole[:-1][:9], **options).finish().output_ids == whole
