"""What clients of llama.cpp, vLLM and LM Studio expect: fields, scoring, tokens and figures."""

from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deltafin.client.requests.spec import Penalties
from deltafin.client.server.limits import LONGEST_TOKENIZED, Limits
from deltafin.client.server.openai.chat_input import ChatBody, TextBody
from support.running import wait_until
from support.serving import CHAT, RESPONSES, TEXT, joined, serving, user


def spec_of(**fields):
    (spec,) = ChatBody(messages=user("Hi"), **fields).specs()
    return spec


@pytest.mark.parametrize(
    "fields",
    [
        *({"chat_template_kwargs": {name: False}} for name in ("enable_thinking", "thinking")),
        *({name: False} for name in ("enable_thinking", "think", "thinking")),
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}, "reasoning_effort": "high"},
        {"reasoning": {"effort": "none"}},
        {"chat_template_kwargs": {"reasoning_effort": "none"}},
    ],
    ids=str,
)
def test_each_way_to_turn_thinking_off_gives_the_same_prompt(k3, fields):
    expected, warned = (
        k3.ask("/tokenize", messages=user("Hi"), reasoning_effort="none"),
        k3.notes.warned[:],
    )
    assert k3.ask("/tokenize", messages=user("Hi"), **fields) == expected
    assert expected != k3.ask("/tokenize", messages=user("Hi"))
    k3.ask(CHAT, messages=user("Hi"), max_tokens=1, **fields)
    assert k3.notes.warned == warned


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        *(({name: 7}, 7) for name in ("thinking_budget_tokens", "thinking_token_budget")),
        ({"thinking_budget": 9, "reasoning": {"max_tokens": 7}}, 7),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, 0),
        ({"chat_template_kwargs": {"thinking_budget": 7}}, 7),
        ({"reasoning_budget": -1}, None),
        ({"thinking": "a shape that nobody knows"}, None),
    ],
)
def test_each_way_to_limit_thinking_gives_a_budget(fields, budget):
    assert spec_of(**fields).options.think_budget == budget


def test_each_way_to_say_no_limit_and_each_name_of_the_penalty_is_read():
    for fields in {"max_tokens": -1}, {"n_predict": -2}, {"max_completion_tokens": -1}:
        assert spec_of(**fields).options.max_new is None
    assert TextBody(prompt="Hi", max_tokens=-1).specs()[0].options.max_new is None
    assert spec_of(n_predict=3).options.max_new == 3
    assert spec_of(repetition_penalty=1.2).penalties == Penalties(repetition=1.2)
    assert spec_of(repeat_penalty=1.2).penalties == Penalties(repetition=1.2, window=64)
    assert spec_of(repeat_penalty=1.2, repeat_last_n=0).penalties == Penalties()


@pytest.mark.slow
def test_the_servers_budget_caps_every_request_and_its_advice_names_its_own_options(
    tiny_k3, server_home, script
):
    with serving(tiny_k3, server_home, Limits(think_budget=4), effort="off") as server:
        script(server, "A long thought that goes on and on.")
        body = {"messages": user("Hi"), "enable_thinking": True}
        thoughts = [
            server.ask(CHAT, max_tokens=20, **body, **more)["choices"][0]["message"]
            for more in ({}, {"thinking_budget": 99}, {"thinking_budget": 2})
        ]
        first, capped, lower = (len(each["reasoning_content"]) for each in thoughts)
        assert 0 < lower < first == capped < 12
        server.ask(CHAT, messages=user("Hi"), max_tokens=1)
        server.ask(CHAT, max_tokens=3, **body)
        (advice,) = wait_until(lambda: server.notes.warned)
        assert "--think-budget" in advice and "--max-new" not in advice


def test_top_k_and_min_p_at_their_narrowest_give_the_greedy_answer(granite):
    def text(**fields):
        return granite.ask(TEXT, prompt="Narrow", max_tokens=12, **fields)["choices"][0]["text"]

    hot = {"temperature": 2, "seed": 1}
    assert text() == text(top_k=1, **hot) == text(min_p=1, **hot) != text(top_k=-1, **hot)


def test_the_final_message_goes_on_only_if_that_is_asked(granite):
    messages = [*user("A river?"), {"role": "assistant", "content": "It is the"}]
    for asked in True, False:
        fields = {"continue_final_message": asked, "add_generation_prompt": not asked}
        granite.ask(CHAT, messages=messages, max_tokens=1, **fields)
        assert granite.last_prompt().endswith("It is the") == asked


@pytest.mark.parametrize("most", [0, 1])
def test_an_echo_has_the_prompts_logprobs_and_one_for_each_new_token(k3, library, script, most):
    script(k3, [max(k3.engine.stop_ids)])
    prompt, body = "Hé 世界, again", {"echo": True, "logprobs": 2, "max_tokens": most}
    scores = library.score(prompt, logprobs=2).finish().prompt_logprobs
    (choice,) = k3.ask(TEXT, prompt=prompt, **body)["choices"]
    table = SimpleNamespace(**choice["logprobs"])
    assert choice["text"] == prompt and len(table.tokens) == len(scores) + most
    assert table.token_logprobs[: len(scores)] == [each.logprob for each in scores]
    assert table.token_logprobs[0] is table.top_logprobs[0] is None
    assert max(table.top_logprobs[3].values()) == scores[3].top[0].logprob
    assert prompt[table.text_offset[len(scores) - 1] :] == scores[-1].text
    chunks = k3.events(TEXT, prompt=prompt, **body)
    assert joined(chunks, "text") == prompt
    assert (
        chunks[0]["choices"][0]["logprobs"]["token_logprobs"] == table.token_logprobs[: len(scores)]
    )


@pytest.mark.parametrize("name", ["k3", "granite"])
def test_a_questions_choices_share_its_rows_together_or_one_after_another(name, request):
    server = request.getfixturevalue(name)

    def score(prompts):
        reply = server.ask(TEXT, prompt=prompts, echo=True, logprobs=1, max_tokens=0)
        scores = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
        return scores, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    for start, is_together in (10, True), (11, False):
        prompts = [[*range(start, start + 100), 200 + n, 5, 6] for n in range(4)]
        found = [score(prompts)] if is_together else [score([prompt]) for prompt in prompts]
        rows = [row for scores, _ in found for row in scores]
        assert all(len(row) == 103 and row[:100] == rows[0][:100] for row in rows)
        assert len({row[100] for row in rows}) == 4
        # A recurrent state is first saved by the second prompt, which shows where they part.
        sharing = 2 if name == "k3" and not is_together else 3
        assert sum(cached for _, cached in found) == sharing * 99


def test_tokens_go_there_and_back_in_both_servers_words(granite):
    text, controls = "Hé <|tool_call|> 世", granite.engine.tokenizer.controls
    ids = granite.ask("/tokenize", prompt=text)["tokens"]
    assert ids == granite.engine.tokenizer.encode(text) and controls["<|tool_call|>"] not in ids
    assert granite.ask("/detokenize", tokens=ids) == {"prompt": text, "content": text}
    pieces = granite.ask("/tokenize", content=text, parse_special=True, with_pieces=True)["tokens"]
    assert {"id": controls["<|tool_call|>"], "piece": "<|tool_call|>"} in pieces
    assert isinstance(pieces[-1]["piece"], list)
    end = granite.http.get("/tokenizer_info").json()["eos_token"]
    assert granite.ask("/tokenize", prompt=end, add_special_tokens=False)["tokens"] == [
        controls[end]
    ]
    for path, body in ("/tokenize", {}), ("/detokenize", {"tokens": [-1]}):
        assert granite.post(path, **body).status_code == 400


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("granite", "<|start_of_role|>assistant<|end_of_role|>"),
        ("k3", '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'),
    ],
)
def test_a_chats_tokens_are_its_prompt_with_or_without_the_replys_opening(name, opening, request):
    server, messages = request.getfixturevalue(name), user("Count me")

    def text(**fields):
        return server.model.vocabulary.text_of(server.ask("/tokenize", **fields)["tokens"])

    server.ask(CHAT, messages=messages, max_tokens=1)
    assert text(messages=messages) == server.last_prompt()
    assert text(messages=messages, add_generation_prompt=False) + opening == server.last_prompt()
    begun = [*messages, {"role": "assistant", "content": "It is"}]
    continued = text(messages=begun, continue_final_message=True, add_generation_prompt=False)
    assert continued.endswith("It is")


def test_a_chat_beyond_the_context_is_tokenized_up_to_the_limit_on_characters(granite):
    empty, length = granite.ask("/tokenize", messages=user("")), 2 * granite.model.info.context
    assert granite.ask("/tokenize", messages=user("?" * length))["count"] == empty["count"] + length
    reply = granite.post("/tokenize", messages=user("?" * (LONGEST_TOKENIZED + 1)))
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_replies_have_timings_and_a_stream_the_prompts_progress(granite):
    body = {"messages": user("Time this, please"), "max_tokens": 3}
    chunks = granite.events(CHAT, return_progress=True, **body)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    timings, total = chunks[-1]["timings"], progress[0]["total"]
    assert progress[-1]["processed"] == total == timings["cache_n"] + timings["prompt_n"]
    assert timings["predicted_n"] == 3 and timings["prompt_per_second"] > 0
    assert granite.ask(CHAT, **body)["timings"] == timings
    assert granite.ask(RESPONSES, input="Hi", max_output_tokens=2)["timings"]["predicted_n"] == 2


@pytest.mark.slow
def test_each_request_has_a_line_in_the_log_and_counts_once_in_the_metrics(
    tiny_granite, server_home
):
    with serving(tiny_granite, server_home, saved_state="off") as server:
        before = len(server.notes.informed)
        for _ in range(2):
            server.ask(TEXT, prompt=[1, 2, 3], max_tokens=2)
        server.post(TEXT, prompt="")
        server.http.get("/a%0Ab%1B")
        server.health()
        wait_until(lambda: len(server.notes.informed) >= before + 4)
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    first, repeat, refused, stray = server.notes.informed[before : before + 4]
    assert first.startswith(f"POST {TEXT} 200") and "3 tokens of prompt (0 reused)" in first
    assert "answered before" in repeat and " 400 " in refused and "empty" in refused
    assert stray.isprintable() and " 404 " in stray
    assert found["deltafin_requests_total", TEXT, "200"] == 2
    assert found["deltafin_requests_total", "other", "404"] == 1
    assert found["deltafin_prompt_tokens_total",] == 3
    assert (found["deltafin_generated_tokens_total",], found["deltafin_running",]) == (2, 0)
