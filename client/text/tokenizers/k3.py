"""The tokenizer of Kimi K3 and Kimi Linear: tiktoken ranks, then 256 control tokens."""

import base64
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tiktoken

from deltafin.client.text.control_escape import ControlEscape
from deltafin.client.text.tokenizers.files import malformed, read_control_names, read_text
from deltafin.client.text.tokenizers.utf8 import ByteStream, check_text

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

CONTROL_TOKENS = 256
# The model's own tokenizer cuts text at these lengths, and where a cut falls changes the ids.
_LONGEST_PIECE = 400_000
_LONGEST_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class K3Tokenizer:
    """Reads `tiktoken.model` and the control tokens' names, at any vocabulary size."""

    def __init__(self, folder: Path) -> None:
        ranks = _read_ranks(folder / "tiktoken.model")
        names = read_control_names(folder)
        controls = self.control_ids = range(len(ranks), len(ranks) + CONTROL_TOKENS)
        if not all(token in controls for token in names):
            raise malformed(
                folder / "tiktoken.model", "the control ids in the config do not follow its ranks"
            )
        self.controls = self.added = {name: token for token, name in names.items()}
        self._bytes = sorted(ranks, key=ranks.__getitem__)
        self._bytes += [
            names.get(token, f"<|reserved_token_{token}|>").encode() for token in controls
        ]
        self._encoding = tiktoken.Encoding(
            "k3", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        pieces = cut(check_text(text))
        return [token for piece in pieces for token in self._encoding.encode_ordinary(piece)]

    def encode_markup(self, text: str) -> list[int]:
        return self.encode_pieces(ControlEscape(self.controls).pieces(text))

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        encoded = (self.encode(piece) if isinstance(piece, str) else [piece] for piece in pieces)
        return [token for ids in encoded for token in ids]

    def guarding(self, markers: Collection[str]) -> "K3Tokenizer":
        return self  # All its added tokens are control tokens.

    def id_of(self, spelling: str) -> int | None:
        return self.controls.get(spelling)

    def stream(self, has_begun: bool = False) -> ByteStream:
        return ByteStream(self.bytes_of)

    def bytes_of(self, token: int) -> bytes:
        return self._bytes[token] if 0 <= token < len(self._bytes) else b""


def cut(text: str) -> Iterator[str]:
    """The pieces that are encoded separately."""
    for offset in range(0, len(text), _LONGEST_PIECE):
        piece = text[offset : offset + _LONGEST_PIECE]
        start = 0
        for run in _RUN.finditer(piece):
            for end in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield piece[start:end]
                start = end
        yield piece[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    # Not tiktoken's loader: it caches by path, and would miss a file that has been replaced.
    rows = (line.split() for line in read_text(path).splitlines() if line.strip())
    try:
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
    except ValueError as error:
        raise malformed(path, "a line is not a base64 token and a rank") from error
    # tiktoken panics on either fault, on the second only once a text needs the missing byte.
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise malformed(path, "its ranks have gaps or repeats")
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise malformed(path, "it lacks some single bytes")
    return ranks
