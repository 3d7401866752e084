"""The tokenizer that a `tokenizer.json` describes, of whichever kind."""

import copy
import json
import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from deltafin.client.text.tokenizers.files import malformed, read_text
from deltafin.client.text.tokenizers.utf8 import ByteStream, check_text
from deltafin.tiers.errors import InputError

_FALLBACK_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary writes printable bytes as themselves and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class JsonTokenizer:
    """Its control tokens, in `controls` by spelling, are the added tokens marked special."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        path = folder / "tokenizer.json"
        self.source = source or read_text(path)
        try:
            self._marked = _build(self.source)
            description = json.loads(self.source)
        except Exception as error:  # The library raises nothing narrower.
            raise malformed(path, error) from error
        self._byte_level = (description.get("decoder") or {}).get("type") == "ByteLevel"
        decoder: Any = self._marked.decoder
        if hasattr(decoder, "cleanup"):
            decoder.cleanup = False  # WordPiece and CTC would remove spaces before punctuation.
        self._added = self._marked.get_added_tokens_decoder()
        self.added: dict[str, int] = {entry.content: token for token, entry in self._added.items()}
        self.controls: dict[str, int] = {
            entry.content: token for token, entry in self._added.items() if entry.special
        }
        model = description["model"]
        unknown = self.controls.get(model.get("unk_token"), model.get("unk_id"))
        self._control_ids = set(self.controls.values())
        self._never_text = self._control_ids - {unknown}

    def encode(self, text: str) -> list[int]:
        encoding, controls = _encode(self._marked, text, post_process=True), self._control_ids
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        if any(token in controls and not post_processed for token, post_processed in pairs):
            encoding = _encode(self._plain, text, post_process=True)
        return self._as_text(encoding)

    def encode_markup(self, text: str) -> list[int]:
        return list(_encode(self._marked, text).ids)

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        # One pass, with secret aliases for the control tokens. Encoding each text alone would
        # differ wherever a tokenizer marks the start of a text or strips beside a control token.
        inner, aliases = self._aliased
        text = "".join(piece if isinstance(piece, str) else aliases[piece] for piece in pieces)
        real = {inner.token_to_id(alias): token for token, alias in aliases.items()}
        return [real.get(token, token) for token in self._as_text(_encode(inner, text))]

    def guarding(self, markers: Collection[str]) -> "JsonTokenizer":
        other, more = copy.copy(self), {marker: self.added[marker] for marker in markers}
        other.controls = self.controls | more
        other._control_ids = set(other.controls.values())
        other._never_text = self._never_text | (other._control_ids - self._control_ids)
        for cached in ("_plain", "_aliased"):
            vars(other).pop(cached, None)
        return other

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self._marked.token_to_id(spelling.encode(errors="replace").decode())
        return token

    def stream(self, has_begun: bool = False) -> "ByteStream | WindowStream":
        if self._byte_level:
            return ByteStream(self._bytes_of)
        return WindowStream(self._marked, self._any_word if has_begun else [])

    @cached_property
    def _any_word(self) -> list[int]:
        """Stands in for the text so far, whose own last ids may be half a character."""
        try:
            return self.encode_markup("a")
        except InputError:
            return []

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """Only for a text that spells a control token, since building it takes long."""
        return self._without_controls()

    def _without_controls(self) -> tokenizers.Tokenizer:
        # A copy, since switching encode_special_tokens back and forth is not safe across threads.
        inner = _build(self.source)
        unmarked = [name for name, token in self.controls.items() if not self._added[token].special]
        inner.add_special_tokens(unmarked)
        inner.encode_special_tokens = True
        return inner

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, str]]:
        inner = self._without_controls()
        secret = secrets.token_hex(16)
        aliases = {token: f"<{secret}:{token}>" for token in self.controls.values()}
        real = {alias: self._added[token] for token, alias in aliases.items()}
        added = [
            tokenizers.AddedToken(alias, lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            for alias, each in real.items()
        ]
        inner.add_tokens(added)
        return inner, aliases

    def _as_text(self, encoding: tokenizers.Encoding) -> list[int]:
        """Spells out the control tokens that a model, such as Unigram, found in its own pieces."""
        ids: list[int] = []
        for token, post_processed in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if post_processed or token not in self._never_text:
                ids.append(token)
                continue
            for character in self._added[token].content:
                try:
                    ids += [piece.id for piece in self._marked.model.tokenize(character)]
                except Exception as error:
                    raise _unencodable(error) from error
        return ids

    def _bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        piece = _piece(self._marked, token) or ""
        try:
            return bytes(_BYTE_OF[character] for character in piece)
        except KeyError:
            return piece.encode()


class WindowStream:
    """A text stream for decoders under which an id's text depends on its neighbours."""

    def __init__(self, inner: tokenizers.Tokenizer, context: list[int]) -> None:
        self._inner = inner
        # Ids already given out, decoded again so that the next is not taken for a text's first.
        self._context = context
        self._held: list[int] = []

    def push(self, token: int) -> str:
        piece = _piece(self._inner, token)
        if piece is None:
            return ""
        self._held.append(token)
        # A run of fallback bytes decodes as a whole: one bad byte later turns all into U+FFFD.
        if _FALLBACK_BYTE.fullmatch(piece):
            return ""
        text = self._held_text()
        return "" if text.endswith("\ufffd") else self._release(text)

    def flush(self) -> str:
        return self._release(self._held_text())

    def _held_text(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]

    def _release(self, text: str) -> str:
        if text:
            self._context, self._held = self._held, []
        return text

    def _decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False)) if ids else ""


def converted(folder: Path) -> str:
    """The `tokenizer.json` for a SentencePiece model, or for a vocabulary and its merges."""
    import transformers  # Slow to import, and seldom needed.

    try:
        load: Any = transformers.AutoTokenizer.from_pretrained
        found = load(folder, local_files_only=True, trust_remote_code=False)
        return str(found.backend_tokenizer.to_str())
    except Exception as error:  # It fails in many ways.
        raise malformed(folder, f"its tokenizer cannot be read: {error!s:.200}") from error


def _build(source: str) -> tokenizers.Tokenizer:
    inner: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
    # Some files keep these settings from training, and they would alter a prompt silently.
    inner.no_truncation()
    inner.no_padding()
    return inner


def _piece(inner: tokenizers.Tokenizer, token: int) -> str | None:
    return inner.id_to_token(token) if 0 <= token < 2**32 else None


def _encode(
    inner: tokenizers.Tokenizer, text: str, post_process: bool = False
) -> tokenizers.Encoding:
    check_text(text)
    try:
        encoding: tokenizers.Encoding = inner.encode(text, add_special_tokens=post_process)
    except Exception as error:
        raise _unencodable(error) from error
    return encoding


def _unencodable(error: Exception) -> InputError:
    return InputError(
        f"The model's tokenizer cannot encode this text ({error}); "
        "remove what its vocabulary lacks."
    )
