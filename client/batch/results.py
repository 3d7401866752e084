"""A batch's file of results, which is also its record of what is done."""

import codecs
import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.system import files

VERSION = 1
_OPENING = b'{"version": '


class Begun(msgspec.Struct):
    output_ids: list[int]
    seed: int | None


class _Journal(msgspec.Struct):
    version: int
    begun: dict[str, Begun]


class _Versioned(msgspec.Struct):
    version: int


class _Result(msgspec.Struct):
    key: str
    model: str
    error: str | None = None


class Results(contextlib.AbstractContextManager["Results"]):
    """It is only appended to. Beside it, a journal has the answers that are under way."""

    def __init__(self, path: Path, model: str) -> None:
        self.errors: dict[str, str | None] = {}
        """By the key of each request that is done."""
        self.begun: dict[str, Begun] = {}
        self._path = path
        self._model = model
        self._journal = path.with_name(f"{path.name}.unfinished")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file: name one, so that a batch can resume.")
        self._file = open(path, "a+b", opener=files.open_private)  # noqa: SIM115
        try:
            self._lock()
            self._read()
            self._read_journal()
        except BaseException:
            self._file.close()
            raise

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, key: str, result: dict[str, Any]) -> None:
        line = {"version": VERSION, "key": key, "model": self._model} | result
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        files.sync(self._file.fileno())
        self.errors[key] = result.get("error")

    def write_journal(self) -> None:
        if self.begun:
            files.write_record(self._journal, _Journal(VERSION, self.begun))
        else:
            self._journal.unlink(missing_ok=True)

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
        for number, line in enumerate(self._file, start=1):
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
        files.check_version(self._path, msgspec.json.decode(line, type=_Versioned).version, VERSION)
        result = msgspec.json.decode(line, type=_Result)
        if result.model != self._model:
            raise InputError(
                f"{self._path} holds answers of {result.model}: use that --model, or another file."
            )
        self.errors[result.key] = result.error

    def _read_journal(self) -> None:
        try:
            self.begun = files.read_record(self._journal, _Journal, VERSION).begun
        except files.NewerFormatError:
            raise
        except (FileNotFoundError, StoreError):
            pass  # Those answers start again.
