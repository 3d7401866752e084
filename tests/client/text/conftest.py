"""Tiny tokenizers of each kind, written as real files."""

import base64
import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from deltafin.client.text.formats.k3 import K3Chat
from deltafin.client.text.tokenizers.base import load_tokenizer
from support.tiny_chat import parse_reply

K3_MERGES = [b"th", b"in", b"ink", b"re", b"se", b"on", b"aa", b"  ", b'="', b"\xe4\xb8"]
K3_CONTROLS = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
CONTROLS = ["<|end|>", "<|role|>", "<|tool_call|>", "<s>"]


class TinyK3:
    """A K3 folder, and a shorthand for its ids: ⟨tag⟩, ⟨/tag⟩ and ∎ for the end of a message."""

    def __init__(self, folder):
        tokens = [bytes([byte]) for byte in range(256)] + K3_MERGES
        lines = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]
        (folder / "tiktoken.model").write_text("\n".join(lines) + "\n")
        self.controls = {name: len(tokens) + place for place, name in enumerate(K3_CONTROLS)}
        names = {token: {"content": name} for name, token in self.controls.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": names}))
        self.folder = folder
        self.tokenizer = load_tokenizer(folder)
        self.chat = K3Chat(folder, self.tokenizer)
        signs = {"∎": "<|end_of_msg|>", "⟨": "<|open|>", "⟨/": "<|close|>", "⟩": "<|sep|>"}
        self._ids = {sign: self.controls[name] for sign, name in signs.items()}

    def ids(self, script):
        return [
            token
            for piece in re.split("(⟨/|⟨|⟩|∎)", script)
            for token in (
                [self._ids[piece]] if piece in self._ids else self.tokenizer.encode(piece)
            )
        ]

    def script(self, ids):
        signs = {token: sign for sign, token in self._ids.items()}
        stream = self.tokenizer.stream()
        return "".join(signs.get(token) or stream.push(token) for token in ids)


@pytest.fixture
def k3(tmp_path):
    return TinyK3(tmp_path)


def byte_level():
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    inner.train_from_iterator(["the user said hello to the tool , 世界 .\n\n"] * 3, trainer)
    return inner


def byte_fallback():
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abehlo", "▁h", "lo"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "h"), ("l", "o")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return inner


def unigram():
    letters = [(chr(code), -5.0) for code in range(33, 127)]
    pieces = [("<unk>", 0.0), *((name, 0.0) for name in CONTROLS), ("▁", -2.0), ("\n", -2.0)]
    inner = Tokenizer(models.Unigram([*pieces, ("▁hello", -3.0), *letters], unk_id=0))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    return inner


def word_piece():
    pieces = ["[UNK]", "hello", "##s", ",", ".", "<", ">", "|", "s", "end"]
    inner = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece(cleanup=True)
    return inner


@pytest.fixture
def write_tokenizer(tmp_path):
    """Writes a tokenizer.json of the named kind to tmp_path, and gives the library's own view."""

    def write(kind):
        kinds = (byte_level, byte_fallback, unigram, word_piece)
        inner = {build.__name__: build for build in kinds}[kind]()
        inner.add_special_tokens(CONTROLS)
        inner.save(str(tmp_path / "tokenizer.json"))
        return inner

    return write


@pytest.fixture
def read_reply():
    return parse_reply
