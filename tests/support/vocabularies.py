"""Writes made-up tokenizers of any size, in Granite's and K3's file formats."""

import base64
import itertools
from collections.abc import Iterator
from pathlib import Path

from support.shards import write_json

_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"

# Ordinary text encodes to ranks below this, however large the vocabulary.
ORDINARY_RANKS = 256 + (len(_LETTERS) + 1) * len(_LETTERS)

K3_CONTROL_IDS = 256
_K3_CONTROLS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    254: "[UNK]",
    255: "[PAD]",
}
_K3_TAG_MARKERS = (3, 4, 5)  # Control ids that K3's config does not call special.

_GRANITE_STOP = "<|end_of_text|>"
_GRANITE_MARKERS = ("<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>")
_GRANITE_TEMPLATE = """\
{%- macro turn(role, text) -%}
{{ '<|start_of_role|>' + role + '<|end_of_role|>' + text + eos_token + '\\n' }}
{%- endmacro -%}
{%- if tools %}{{ turn('tools', tools | tojson) }}{% endif -%}
{%- for message in messages %}{{ turn(message['role'], message['content']) }}{% endfor -%}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif -%}
"""


def granite_control_ids(vocab_size: int) -> list[int]:
    """The stop id comes first and the markers last, as in the real vocabulary."""
    return [0, *range(vocab_size - len(_GRANITE_MARKERS), vocab_size)]


def write_granite_tokenizer(folder: Path, vocab_size: int) -> None:
    write_json_tokenizer(folder, vocab_size, _GRANITE_TEMPLATE, (_GRANITE_STOP, *_GRANITE_MARKERS))


def write_json_tokenizer(
    folder: Path, vocab_size: int, template: str, special: tuple[str, ...], plain=()
) -> list[int]:
    """Gives the added ids. The first of `special` has the id 0, and byte b has b + 1."""
    stop, *markers = *special, *plain
    ids = [0, *range(vocab_size - len(markers), vocab_size)]
    controls = {
        id_: _added_token(text, text in special)
        for id_, text in zip(ids, (stop, *markers), strict=True)
    }
    tokens = [_visible(token) for token in _tokens(vocab_size - len(controls))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id_, **entry} for id_, entry in controls.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: id_ for id_, token in enumerate([stop, *tokens])},
            "merges": [[token[:-1], token[-1]] for token in tokens[256:]],
        },
    }
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        "add_bos_token": False,
        "add_prefix_space": False,
        "added_tokens_decoder": {str(id_): entry for id_, entry in controls.items()},
        "additional_special_tokens": special[1:],
        **{f"{role}_token": stop for role in ("bos", "eos", "pad", "unk")},
        "chat_template": template,
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", config)
    return ids


def write_k3_tokenizer(folder: Path, vocab_size: int, controls=_K3_CONTROLS) -> list[int]:
    """Gives the control ids, which are the last 256. Byte b has the id b."""
    ranks = vocab_size - K3_CONTROL_IDS
    lines = (b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(_tokens(ranks)))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {
            str(ranks + offset): _added_token(text, special=offset not in _K3_TAG_MARKERS)
            for offset, text in controls.items()
        },
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad", "unk")},
    }
    write_json(folder / "tokenizer_config.json", config)
    return list(range(ranks, vocab_size))


def _added_token(text: str, special: bool = True) -> dict:
    flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": text, "special": special, **flags}


def _tokens(count: int) -> list[bytes]:
    if count < 256:
        raise ValueError("The vocabulary is too small for 256 bytes and the control ids.")
    merges = itertools.islice(_merges(), count - 256)
    return [bytes([byte]) for byte in range(256)] + [merge.encode() for merge in merges]


def _merges() -> Iterator[str]:
    """Pairs, then words that no text holds. Each is an earlier token and one more letter."""
    for first, second in itertools.product(" " + _LETTERS, _LETTERS):
        yield first + second
    for length in itertools.count(1):
        for letters in itertools.product(_LETTERS, repeat=length):
            yield "zq" + "".join(letters)


_INVISIBLE = [*range(33), *range(127, 161), 173]
_STAND_INS = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}


def _visible(token: bytes) -> str:
    """Spells a token as byte-level BPE does, with a stand-in for each unprintable byte."""
    return token.decode("latin-1").translate(_STAND_INS)
