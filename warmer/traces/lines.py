"""A trace file as blocks of whole lines, in bounded memory, whether or not it is compressed."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deltafin.tiers.errors import InputError

BLOCK = 1 << 20
LONGEST_LINE = 16 << 20
"""A record of 4,096 of K3's positions takes under 1 MiB."""

_GZIP = b"\x1f\x8b"

Stream = io.BufferedReader | gzip.GzipFile


class Block(NamedTuple):
    start: int
    """Offsets count bytes after decompression."""
    data: bytes
    """Whole lines; only the file's last may lack its end. Empty for a line that is too long."""

    @property
    def end(self) -> int:
        return self.start + len(self.data)


@contextlib.contextmanager
def open_trace(path: Path) -> Iterator[Stream]:
    """A pipe will do, if it is read from its start."""
    try:
        with path.open("rb") as file:
            start = file.peek(2)[:2]
            if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise InputError(f"{path} is UTF-16 text: save it as UTF-8.")
            yield gzip.GzipFile(fileobj=file) if start == _GZIP else file
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}): copy it again.") from error
    except OSError as error:
        why = error.strerror or error
        raise InputError(f"Cannot read the trace {path} ({why}): name a readable file.") from error


def read_at(stream: Stream, offset: int, length: int) -> bytes:
    """Short if the file ends first."""
    try:
        stream.seek(offset)
    except EOFError:
        return b""
    return _read(stream, length)


def blocks(stream: Stream, offset: int = 0) -> Iterator[Block]:
    if stream.seekable() and (offset or stream.tell()):
        read_at(stream, offset, 0)
    rest, is_skipping = b"", False
    while data := _read(stream, BLOCK):
        is_last = len(data) < BLOCK
        if is_skipping:
            skipped = data.find(b"\n") + 1
            is_skipping = not skipped
            offset += skipped or len(data)
            data = data[skipped:] if skipped else b""
        if is_last:
            rest += data
            break
        if whole := data.rfind(b"\n") + 1:
            block = Block(offset, rest + data[:whole])
            yield block
            offset, rest = block.end, data[whole:]
        elif len(rest := rest + data) > LONGEST_LINE:
            yield Block(offset, b"")
            offset, rest, is_skipping = offset + len(rest), b"", True
    if rest:
        yield Block(offset, rest)


def _read(stream: Stream, length: int) -> bytes:
    parts = []
    # A gzip file that is still being written ends early, and `read` would drop what came before.
    with contextlib.suppress(EOFError):
        while length and (part := stream.read1(length)):
            parts.append(part)
            length -= len(part)
    return b"".join(parts)
