"""A batch's file of results, which is also its record of what is done."""

import codecs
import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from deltafin.tiers.errors import InputError, StoreError, attempt
from deltafin.tiers.system import files, records

VERSION = 1
_OPENING = b'{"version": '


class Begun(msgspec.Struct):
    output_ids: list[int]
    seed: int | None


class _Journal(msgspec.Struct):
    version: int
    begun: dict[str, Begun]
    weights: str | None = None


class _Result(msgspec.Struct):
    key: str
    model: str
    error: str | None = None
    spine: str | None = None
    weights: str | None = None
    tower: str | None = None


class Results(contextlib.AbstractContextManager["Results"]):
    """It is only appended to. Beside it, a journal has the answers that are under way."""

    def __init__(self, path: Path, model: str) -> None:
        self.errors: dict[str, str | None] = {}
        """By the key of each request that is done."""
        self.begun: dict[str, Begun] = {}
        self.spine: str | None = None
        """Of the answers so far. The first release did not say."""
        self._weights: set[str | None] = set()
        self._towers: set[str | None] = set()
        self._marks: dict[str, str] = {}
        self._begun_by: str | None = None
        self._path = path
        self._model = model
        self._journal = path.with_name(f"{path.name}.unfinished")
        self._open()
        try:
            with self._writing():
                self._read_journal()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def tie_to(self, spine: str, weights: str) -> str | None:
        """Marks the answers from now on, and refuses to mix them. May give a warning."""
        self._marks = {"spine": spine, "weights": weights}
        self._refuse_others()
        if self._begun_by not in (None, weights):
            self.begun.clear()
        if None in self._weights:
            return f"{self._path} does not say which weights made its earlier answers."
        return None

    def check_tower(self, tower: str) -> None:
        """As `tie_to` does for the weights, before an answer to images is begun."""
        if not self._towers <= {None, tower}:
            raise InputError(
                f"{self._path} holds answers of another vision tower than {self._model} has now, "
                "since it was changed or repaired: name another file."
            )

    def add(self, key: str, result: dict[str, Any]) -> None:
        marks = {} if "error" in result else self._marks
        line = {"version": VERSION, "key": key, "model": self._model} | marks | result
        self.follow()
        with self._writing():
            self._append(json.dumps(line).encode() + b"\n")
        self.errors[key] = result.get("error")

    def follow(self) -> None:
        """If the file was deleted, replaced or emptied, the one that has its name takes over."""
        with self._writing():
            status = os.fstat(self._file.fileno())
            is_named = self._path.exists() and os.path.samestat(status, self._path.stat())
            if is_named and status.st_size == self._size:
                return
            with self._file as old:
                old.seek(0)
                lines = [] if is_named else old.read().splitlines(keepends=True)
            self._open()
            self._refuse_others()
            for line in filter(bytes.strip, lines):
                line = line.removeprefix(codecs.BOM_UTF8)
                if msgspec.json.decode(line, type=_Result).key not in self.errors:
                    self._append(line)
                    self._note(line)

    def write_journal(self) -> None:
        with self._writing(self._journal):
            if self.begun:
                journal = _Journal(VERSION, self.begun, self._marks.get("weights"))
                records.write_record(self._journal, journal)
            else:
                self._journal.unlink(missing_ok=True)

    def _writing(self, path: Path | None = None) -> contextlib.AbstractContextManager[None]:
        remedy = "mend that, and the same command goes on where it was."
        return attempt(f"write {path or self._path}", remedy)

    def _open(self) -> None:
        if self._path.exists() and not self._path.is_file():
            raise InputError(
                f"{self._path} is not a plain file: name one, so that a batch can resume."
            )
        with self._writing(), contextlib.ExitStack() as cleanup:
            # Not buffered, or closing it would try a failed write again.
            file = open(self._path, "a+b", 0, opener=files.open_private)  # noqa: SIM115
            self._file = cleanup.enter_context(file)
            self.errors.clear()
            self._lock()
            self._read()
            self._size = self._file.seek(0, os.SEEK_END)
            files.sweep(self._path.parent, self._journal.name)
            cleanup.pop_all()

    def _append(self, line: bytes) -> None:
        while line:
            line = line[self._file.write(line) :]
        files.sync(self._file.fileno())
        self._size = self._file.tell()

    def _refuse_others(self) -> None:
        if not self._marks or self._weights <= {None, self._marks["weights"]}:
            return
        if self.spine != self._marks["spine"]:
            raise InputError(
                f"{self._path} holds answers of the {self.spine} spine: use --spine {self.spine}, "
                "or another file."
            )
        raise InputError(
            f"{self._path} holds answers of other weights than {self._model} has now, since it "
            "was changed or repaired: name another file."
        )

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another batch is writing {self._path}: wait for it, or name another file."
            ) from None

    def _read(self) -> None:
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(_lines(self._file), start=1):
            try:
                if line.strip():
                    self._note(line.removeprefix(codecs.BOM_UTF8))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                # A kill can tear the last line, and a power cut can leave zeros in its place.
                torn = line.rstrip(b"\0")[: len(_OPENING)]
                is_whole = line.endswith(b"\n") or isinstance(error, msgspec.ValidationError)
                if is_whole or not _OPENING.startswith(torn):
                    raise InputError(
                        f"Line {number} of {self._path} is not a batch's result: "
                        "remove that line, or name another file."
                    ) from None
                self._file.truncate(self._file.seek(-len(line), os.SEEK_END))
                return
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _note(self, line: bytes) -> None:
        files.check_version(
            self._path, msgspec.json.decode(line, type=records.Versioned).version, VERSION
        )
        result = msgspec.json.decode(line, type=_Result)
        if result.model != self._model:
            raise InputError(
                f"{self._path} holds answers of {result.model}: use that --model, or another file."
            )
        self.errors[result.key] = result.error
        if result.error is None:
            self.spine = result.spine or self.spine
            self._weights.add(result.weights)
            self._towers.add(result.tower)

    def _read_journal(self) -> None:
        try:
            journal = records.read_record(self._journal, _Journal, VERSION)
            self.begun, self._begun_by = journal.begun, journal.weights
        except files.NewerFormatError:
            raise
        except (FileNotFoundError, StoreError):
            pass  # Those answers start again.


def _lines(file: BinaryIO) -> Iterator[bytes]:
    with open(file.fileno(), "rb", closefd=False) as buffered:
        yield from buffered
