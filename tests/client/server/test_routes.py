"""Chat and text completions, through the official SDK wherever it has a way."""

import math

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.serving import CHAT, RESPONSES, TEXT, joined, serving, user

THOUGHT = "Hm, 世.⟨/think⟩⟨response⟩Yes 🙂⟨/response⟩⟨/message⟩"


def test_a_chat_gets_the_librarys_answer_streamed_or_not(k3, library):
    right = library.chat(user("Hello"), max_new=12, effort="off").finish()
    body = {"messages": user("Hello"), "max_tokens": 12, "reasoning_effort": "none"}
    chunks = k3.events(CHAT, stream_options={"include_usage": True}, **body)
    whole = ChatCompletion.model_validate(k3.ask(CHAT, **body))
    assert joined(chunks) == whole.choices[0].message.content == right.text != ""
    *deltas, last, usage = map(ChatCompletionChunk.model_validate, chunks)
    assert deltas[0].choices[0].delta.role == "assistant"
    assert last.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (usage.choices, usage.usage.completion_tokens) == ([], 12)
    assert usage.usage.prompt_tokens == whole.usage.prompt_tokens == len(right.prompt_ids)
    assert k3.post(CHAT, stream=True, **body).text.endswith("\n\ndata: [DONE]\n\n")


def test_reasoning_comes_apart_and_logprobs_cover_just_the_content(k3, script, ids_of):
    script(k3, THOUGHT)
    body = {"messages": user("Think"), "logprobs": True, "top_logprobs": 2}
    chunks, whole = k3.events(CHAT, **body), ChatCompletion.model_validate(k3.ask(CHAT, **body))
    (choice,) = whole.choices
    assert joined(chunks, "reasoning_content") == choice.message.reasoning_content == "Hm, 世."
    assert (joined(chunks), choice.finish_reason) == ("Yes 🙂", "stop")
    thinking = len(ids_of(k3, "Hm, 世.⟨/think⟩")) - 1
    assert whole.usage.completion_tokens_details.reasoning_tokens == thinking
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "Yes 🙂"
    assert all(t.logprob <= t.top_logprobs[0].logprob and len(t.top_logprobs) == 2 for t in tokens)
    streamed = [(chunk["choices"][0]["logprobs"] or {}).get("content", []) for chunk in chunks]
    assert [token for each in streamed for token in each] == [t.to_dict() for t in tokens]


@pytest.mark.parametrize(
    ("effort", "level"),
    [
        *(("none", "off"), ("minimal", "low"), ("low", "low"), ("medium", "high")),
        *(("high", "high"), ("xhigh", "max"), ("max", "max"), (None, "max")),
    ],
)
def test_every_effort_maps_to_its_level(effort, level, k3, library):
    right = library.chat(user("Effort"), max_new=1, effort=level, logprobs=0).finish()
    k3.ask(CHAT, messages=user("Effort"), max_tokens=1, reasoning_effort=effort)
    assert next(reversed(k3.tracker._kept)).answers[0].prompt_ids == right.prompt_ids


def test_what_front_ends_send_is_accepted_and_what_has_no_effect_is_logged_once(granite):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": None, "audio": None},
        {"role": "user", "content": "Hi", "id": 7},
    ]
    extras = {"top_k": 40, "user": "me", "store": False, "stop": None, "tools": [], "n": 1}
    for _ in range(2):
        reply = granite.sdk.chat.completions.create(
            model="deltafin-kimi-k3",
            messages=messages,
            max_completion_tokens=2,
            reasoning_effort="medium",
            extra_body=extras,
        )
        assert (reply.model, reply.usage.completion_tokens) == (granite.name, 2)
    warned = "\n".join(granite.notes.warned)
    assert [warned.count(word) for word in ("top_k", "not think", "kimi", "'user'")] == [1, 1, 1, 0]


def test_fields_without_effect_are_logged_also_when_false_or_nested(granite):
    form = {"type": "text", "grammar": "a"}
    granite.ask(CHAT, messages=user("Hi"), max_tokens=1, mirostat=False, response_format=form)
    extras = {"reasoning": {"summary": "auto"}, "include": ["more"], "background": False}
    granite.ask(RESPONSES, input="Hi", max_output_tokens=1, store=False, **extras)
    warned = "\n".join(granite.notes.warned)
    for name in ("'mirostat'", "response_format.grammar", "reasoning.summary", "include more"):
        assert name in warned
    assert "background" not in warned and "store" not in warned


def test_a_later_turn_reports_its_cached_tokens(granite):
    history = user("Remember all of this long first message.")
    first = granite.ask(CHAT, messages=history, max_tokens=2)["usage"]
    history += [{"role": "assistant", "content": "I will."}, *user("And?")]
    second = granite.ask(CHAT, messages=history, max_tokens=2)["usage"]
    cached = second["prompt_tokens_details"]["cached_tokens"]
    assert first["prompt_tokens"] <= cached < second["prompt_tokens"]


def test_sampling_follows_the_seed_and_each_choice_has_its_own(k3, library):
    options = {"temperature": 1.5, "top_p": 0.9}
    right = [library.complete("Once", max_new=6, seed=s, **options).finish().text for s in (4, 5)]
    chunks = k3.events(TEXT, prompt="Once", max_tokens=6, seed=4, n=2, **options)
    assert [joined(chunks, "text", index) for index in (0, 1)] == right
    unseeded = [k3.ask(TEXT, prompt="Once", max_tokens=9, temperature=2) for _ in range(2)]
    assert unseeded[0]["choices"] != unseeded[1]["choices"]


def test_prompts_may_be_texts_or_ids_and_may_be_echoed(k3, library):
    right = [library.complete(text, max_new=3).finish() for text in ("one", "and two")]
    for prompt in (["one", "and two"], [each.prompt_ids for each in right]):
        reply = Completion.model_validate(k3.ask(TEXT, prompt=prompt, max_tokens=3, echo=True))
        assert [c.text for c in reply.choices] == ["one" + right[0].text, "and two" + right[1].text]
        assert reply.usage.prompt_tokens == sum(len(each.prompt_ids) for each in right)


def test_a_stop_ends_the_text_and_its_logprobs(granite, script):
    script(granite, "one, two. three")
    reply = Completion.model_validate(granite.ask(TEXT, prompt="Count", stop="o. t", logprobs=1))
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("one, tw", "stop")
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert "".join(tokens).startswith("one, tw") and "three" not in "".join(tokens)
    assert offsets == [len("Count" + "".join(tokens[:place])) for place in range(len(tokens))]
    assert all(0 < math.exp(value) < 1 for value in choice.logprobs.token_logprobs)


def test_biases_and_penalties_change_the_choice(granite):
    def text(**body):
        bias = {ord("a") + 1: 100, ord("b") + 1: 97}
        return granite.ask(TEXT, prompt="x", max_tokens=6, logit_bias=bias, **body)["choices"][0]

    assert text()["text"] == "aaaaaa"
    assert text(frequency_penalty=2)["text"].count("b") in (2, 3)


def test_the_model_is_listed_under_a_name_that_is_no_path(k3, tiny_k3):
    assert k3.sdk.models.list().data[0].id == tiny_k3.name
    assert k3.sdk.models.retrieve("deltafin-kimi-k3").id == tiny_k3.name


@pytest.mark.slow
def test_upstreams_ceiling_holds_whatever_is_asked(tiny_granite, server_home, monkeypatch):
    monkeypatch.setenv("K3_SERVER_MAX_TOKENS", "3")
    with serving(tiny_granite, server_home) as server:
        made = [server.ask(CHAT, messages=user("Hi"), max_tokens=n) for n in (2, 9, None)]
    assert [each["usage"]["completion_tokens"] for each in made] == [2, 3, 3]
