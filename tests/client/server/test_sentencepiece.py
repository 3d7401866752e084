"""A tokenizer that puts a token and a space before each text, and strips that space again."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from deltafin.client.requests.spec import Options, RequestSpec
from support.checkpoints import make_family
from support.serving import CHAT, TEXT, joined, serving, user
from support.shards import write_json

PIECES = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ahilo", "▁h", "▁hi", "lo"]
END, START, SPACE, HI, LO = map(PIECES.index, ("</s>", "<s>", "▁", "▁hi", "lo"))
TEMPLATE = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}"


def write_tokenizer(folder):
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    merges = [("▁", "h"), ("▁h", "i"), ("l", "o")]
    inner = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    inner.add_special_tokens(PIECES[:2])
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    inner.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def server(tmp_path_factory, server_home):
    folder = make_family(tmp_path_factory.mktemp("sentencepiece"), "mixtral")
    write_tokenizer(folder)
    with serving(folder, server_home) as running:
        yield running


@pytest.mark.parametrize(
    ("prompt", "text"), [("lo", " hi hi"), ("é", " hi hi"), ([START, LO], " hi hi"), ("", "hi hi")]
)
def test_a_completion_keeps_its_first_space_unless_it_begins_the_text(server, script, prompt, text):
    script(server, [HI, HI, END])
    assert server.ask(TEXT, prompt=prompt)["choices"][0]["text"] == text
    assert joined(server.events(TEXT, prompt=prompt, max_tokens=9), "text") == text


def test_a_completion_that_begins_with_bytes_is_not_damaged_by_those_of_its_prompt(server, script):
    script(server, [*(PIECES.index(f"<0x{byte:02X}>") for byte in "世".encode()), END])
    assert server.ask(TEXT, prompt="界")["choices"][0]["text"] == "世"


@pytest.mark.parametrize(("continues", "text"), [(True, " hi"), (False, "hi")])
def test_only_a_continued_message_keeps_its_first_space(server, script, continues, text):
    script(server, [HI, END])
    messages = [*user("lo"), {"role": "assistant", "content": "lo"}]
    reply = server.ask(CHAT, messages=messages, continue_final_message=continues)
    assert reply["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize(("text", "ids"), [(" hi", [HI]), ("lo", [LO])])
def test_a_text_that_is_scored_after_a_context_gets_no_token_or_space_before_it(server, text, ids):
    request = server.model.prepare(RequestSpec(Options(0), prompt=text, context="hi"))
    assert (request.prompt, request.scored_from) == ([START, HI, *ids], 2)


def test_an_echos_offsets_do_not_count_the_token_before_the_text(server):
    reply = server.ask(TEXT, prompt="hi hilo", echo=True, logprobs=0, max_tokens=0)
    assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 2, 5]


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"prompt": "lo"}, [START, SPACE, LO]),
        ({"prompt": "lo", "add_special_tokens": False}, [SPACE, LO]),
        ({"content": "lo"}, [SPACE, LO]),
        ({"content": "lo", "add_special": True}, [START, SPACE, LO]),
        ({"prompt": "</s>"}, [START, END]),
        ({"prompt": "</s>", "add_special_tokens": False}, [END]),
    ],
)
def test_tokenize_adds_the_first_token_as_each_server_does(server, fields, ids):
    assert server.ask("/tokenize", **fields)["tokens"] == ids
