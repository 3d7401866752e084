"""Tokenizers of both kinds: encoding, streaming and bad files."""

import random

import pytest

from deltafin.client.text.tokenizers import json_tokenizer
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.client.text.tokenizers.k3 import cut
from deltafin.tiers.errors import InputError, ModelError

KINDS = ["byte_level", "byte_fallback", "unigram", "word_piece"]


def pieces(tokenizer, ids):
    stream = tokenizer.stream()
    return [stream.push(token) for token in ids] + [stream.flush()]


def test_k3_text_that_spells_a_marker_stays_text(k3):
    ids = k3.tokenizer.encode("<|open|> [BOS] 世界")
    assert not set(ids) & set(k3.controls.values())
    assert "".join(pieces(k3.tokenizer, ids)) == "<|open|> [BOS] 世界"


def test_k3_spells_control_ids_and_skips_ids_beyond_them(k3):
    first = k3.controls["[BOS]"]
    ids = [first, first + 255, first + 256, -1]
    assert pieces(k3.tokenizer, ids) == ["[BOS]", f"<|reserved_token_{first + 255}|>", "", "", ""]


def test_k3_streams_any_bytes_as_if_decoded_at_once(k3):
    rng = random.Random(0)
    for _ in range(200):
        data = bytes(rng.choices("a世🙂é".encode() + b"\xff", k=8))
        assert "".join(pieces(k3.tokenizer, data)) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("", []),
        ("a" * 25_000, [25_000]),
        ("a" * 50_001, [25_000, 25_000, 1]),
        ("ab" + "\x1c " * 12_501 + "c", [25_002, 3]),
        ("a " * 195_000 + "b" * 30_000, [400_000, 20_000]),
    ],
    ids=["empty", "longest run", "two cuts", "whitespace", "run across pieces"],
)
def test_k3_cuts_long_texts_and_long_runs(text, lengths):
    assert [len(piece) for piece in cut(text)] == lengths


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_text_gets_the_ids_of_the_library(kind, write_tokenizer, tmp_path):
    inner = write_tokenizer(kind)
    for text in ["", "hello hellos , .", " hello\n世界"]:
        assert load_tokenizer(tmp_path).encode(text) == inner.encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_control_token_stays_text(kind, write_tokenizer, tmp_path):
    write_tokenizer(kind)
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("hello<|end|><s>")[len(tokenizer.encode("")) :]
    assert not set(ids) & set(tokenizer.controls.values())
    assert "".join(pieces(tokenizer, ids)).replace(" ", "") == "hello<|end|><s>"


@pytest.mark.parametrize("kind", KINDS)
def test_streamed_pieces_join_to_the_whole_decoding(kind, write_tokenizer, tmp_path):
    inner = write_tokenizer(kind)
    if kind == "word_piece":
        inner.decoder.cleanup = False
    tokenizer = load_tokenizer(tmp_path)
    rng = random.Random(1)
    likely = inner.encode("hello  世界 🙂 , <|end|>").ids
    for _ in range(500):
        ids = [
            rng.choice(likely) if rng.random() < 0.7 else rng.randrange(inner.get_vocab_size() + 9)
            for _ in range(rng.randrange(12))
        ]
        assert "".join(pieces(tokenizer, ids)) == inner.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_a_stream_never_splits_a_character(kind, write_tokenizer, tmp_path):
    inner = write_tokenizer(kind)
    ids = inner.encode("é🙂 hello", add_special_tokens=False).ids
    streamed = pieces(load_tokenizer(tmp_path), [-1, 2**40, *ids])
    assert "".join(streamed) == "é🙂 hello"
    assert streamed[-1] == ""


def test_ordinary_text_and_markup_need_no_second_tokenizer(write_tokenizer, tmp_path, monkeypatch):
    inner = write_tokenizer("byte_level")
    tokenizer = load_tokenizer(tmp_path)
    monkeypatch.setattr(json_tokenizer, "_build", pytest.fail)
    assert tokenizer.encode("hello") == inner.encode("hello").ids
    assert tokenizer.encode_markup("<|end|>") == [tokenizer.controls["<|end|>"]]


def test_truncation_left_in_the_file_does_not_cut_a_prompt(write_tokenizer, tmp_path):
    inner = write_tokenizer("byte_level")
    whole = inner.encode("hello " * 9).ids
    inner.enable_truncation(3)
    inner.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("hello " * 9) == whole


def test_a_lone_surrogate_is_refused(k3, write_tokenizer, tmp_path):
    write_tokenizer("byte_level")
    (tmp_path / "tiktoken.model").unlink()
    for tokenizer in (k3.tokenizer, load_tokenizer(tmp_path)):
        with pytest.raises(InputError, match=r"U\+D83D"):
            tokenizer.encode("a\ud83d")


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(ModelError, match="neither"):
        load_tokenizer(tmp_path / "absent")


@pytest.mark.parametrize("content", [b"", b"{}", b"[1", b"\xff"])
def test_a_damaged_tokenizer_json_is_refused(content, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(ModelError, match="malformed"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tiktoken.model", lambda text: ""),
        ("tiktoken.model", lambda text: text + "not a rank\n"),
        ("tiktoken.model", lambda text: text.replace(" 7\n", " 8\n")),
        ("tiktoken.model", lambda text: text + "enp6 266\n"),
        ("tokenizer_config.json", lambda text: text[:-1]),
        ("tokenizer_config.json", lambda text: "{}"),
        ("tokenizer_config.json", lambda text: text.replace('"[BOS]"', "1")),
    ],
)
def test_damaged_k3_files_are_refused(name, damage, k3):
    path = k3.folder / name
    path.write_text(damage(path.read_text()))
    with pytest.raises(ModelError, match="malformed"):
        load_tokenizer(k3.folder)


def test_k3_without_its_config_is_refused(k3):
    (k3.folder / "tokenizer_config.json").unlink()
    with pytest.raises(ModelError, match="cannot be read"):
        load_tokenizer(k3.folder)
