"""Checkpoints of prompts under way, from which one that was killed goes on at its last layer.

Each prompt has a locked folder of row files, and a record that lists their blocks. The record is
replaced only once those are on the disk, and files that it no longer lists are then deleted.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec
import numpy as np
import xxhash

from deltafin.client.engine.rows import RowBlock, RowFile, RowFileError, Rows, file_errors
from deltafin.client.engine.sweep import SequenceStep, Waiting
from deltafin.client.kernels.kv_cache import Cache, KVCache, RecurrentState
from deltafin.client.saved.prompt_folders import LOCK, RECORD, SUFFIX, VERSION, delete, forget_old
from deltafin.daemon.protocol.routes import ID, WEIGHT
from deltafin.tiers.drives.volumes import prepare_private_folder
from deltafin.tiers.errors import StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import NewerFormatError, open_private
from deltafin.tiers.system.locks import try_lock
from deltafin.tiers.system.records import read_record, write_record

if TYPE_CHECKING:
    from deltafin.client.engine.long_step import LongStep

EVERY_S = 60.0
"""Of work, between the checkpoints of rows that are all in memory."""
LAYERS = "layers"


class _Rows(msgspec.Struct):
    file: str
    blocks: dict[int, RowBlock]


class _Layer(msgspec.Struct):
    caches: dict[int, list[RowBlock]]
    """After so many rows. A KV cache has only the last count, with all the new positions."""
    chosen: list[RowBlock]


class CheckpointRecord(msgspec.Struct):
    version: int
    start: int
    """The position of its first row. What comes before is in the saved state."""
    rows: int
    layers: list[_Layer]
    stream: list[_Rows]
    tapped: dict[int, _Rows]


def prompt_name(key: str, ids: Sequence[int], marks: Sequence[int], taps: Sequence[int]) -> str:
    """`key` is that of the model's saved state."""
    digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([ids, marks, taps]))
    return f"{key}-{digest}{SUFFIX}"


class PromptCheckpoint:
    """One prompt's. Without a `name`, or after a failure, its files are unlinked when made."""

    def __init__(self, home: Home, name: str | None, warn: Callable[[str], None]) -> None:
        self._home, self._warn = home, warn
        self._folder = home.states / name if name else None
        self._lock: BinaryIO | None = None
        self._file: RowFile | None = None
        self._layers: list[_Layer] = []
        self.unsaved_s = 0.0
        """The work that a kill would lose."""

    @property
    def is_kept(self) -> bool:
        return self._folder is not None

    @property
    def is_written(self) -> bool:
        return bool(self._layers)

    def find(self) -> CheckpointRecord | None:
        """What an earlier run of the prompt has left."""
        forget_old(self._home.states, time.time())
        if not (self._folder and _exists(self._folder) and (folder := self._locked())):
            return None
        try:
            return read_record(folder / RECORD, CheckpointRecord, VERSION)
        except NewerFormatError as error:
            self._warn(str(error))
            self._unlock()
            self._folder = None
        except FileNotFoundError:
            self.discard()
        except (OSError, StoreError):
            self._give_up_damaged()
        return None

    def restore(self, record: CheckpointRecord, step: "LongStep") -> bool:
        """Takes a step that has not begun to where the record's was."""
        try:
            file = self._open(LAYERS, "r+b")
            stream, tapped = (
                [Rows.stored(self._open(it.file, "rb"), it.blocks, step.in_memory) for it in kept]
                for kept in (record.stream, record.tapped.values())
            )
            for number, layer in enumerate(record.layers):
                step.after[number] = _restored(step.state[number], layer, file)
                if layer.chosen:
                    step.chosen[number] = file.read(layer.chosen[0]), file.read(layer.chosen[1])
        except RowFileError:
            self._give_up_damaged()
            return False
        by_layer = dict(zip(record.tapped, tapped, strict=True))
        step.reached = Waiting(len(record.layers), stream, by_layer)
        self._file, self._layers = file, record.layers
        return True

    def write(self, step: SequenceStep, start: int) -> None:
        """A failure costs only the checkpoints."""
        try:
            with file_errors():
                if folder := self._locked():
                    self._write(folder, step, start)
        except RowFileError as error:
            if self._folder and _exists(self._folder):  # Or `forget` has been at work.
                self._warn(f"The prompt's progress cannot be saved ({error}), so it is not kept.")
            self.discard()
            self._folder = None
        self.unsaved_s = 0.0

    def new_file(self) -> RowFile:
        if folder := self._locked():
            with contextlib.suppress(RowFileError):
                return self._open(f"{secrets.token_hex(8)}.rows", "x+b")
            if _exists(folder):
                self._warn(
                    f"No file can be made in {folder}, so the prompt's progress is not kept."
                )
            self.discard()
            self._folder = None
        return self.new_scratch()

    def new_scratch(self) -> RowFile:
        with file_errors():
            return RowFile(tempfile.TemporaryFile(buffering=0, dir=self._home.root))

    def discard(self) -> None:
        """Files that are open stay good."""
        if self._lock and self._folder:
            with contextlib.suppress(OSError):
                delete(self._folder)
        self._unlock()

    def close(self) -> None:
        """A checkpoint that has been written stays, for the same prompt to go on from."""
        if self._folder and not _exists(self._folder / RECORD):
            self.discard()
        self._unlock()

    def _write(self, folder: Path, step: SequenceStep, start: int) -> None:
        done, stream, tapped = step.waiting(self.new_file)
        # It must not be what fills the disk.
        if sum(rows.size for rows in stream if not rows.file) > shutil.disk_usage(folder).free // 2:
            raise RowFileError("the disk is nearly full")
        file = self._file = self._file or self._open(LAYERS, "w+b")
        layers = self._layers[:done]
        layers += [_stored(step, number, file) for number in range(len(layers), done)]
        files = {file, *(rows.store() for rows in (*stream, *tapped.values()))}
        if not self._folder:
            return
        for each in files:
            os.fsync(each.file.fileno())
        listed = [_Rows(rows.store().name, rows.blocks) for rows in stream]
        taps = {layer: _Rows(rows.store().name, rows.blocks) for layer, rows in tapped.items()}
        record = CheckpointRecord(VERSION, start, len(step.ids), layers, listed, taps)
        write_record(folder / RECORD, record, is_durable=False)
        self._layers = layers
        needed = {LOCK, RECORD, *(each.name for each in files)}
        for path in [path for path in folder.iterdir() if path.name not in needed]:
            path.unlink()

    def _locked(self) -> Path | None:
        """The folder, unless another has it: the same prompt may run twice at once."""
        if self._folder and not self._lock:
            try:
                prepare_private_folder(self._folder.parent)
                self._folder.mkdir(0o700, exist_ok=True)
                self._lock = try_lock(self._folder / LOCK)
            except (OSError, StoreError) as error:
                why = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
                self._warn(f"The prompt's progress cannot be saved ({why}), so it is not kept.")
            self._folder = self._folder if self._lock else None
        return self._folder

    def _unlock(self) -> None:
        lock, self._lock, self._file, self._layers = self._lock, None, None, []
        if lock:
            lock.close()

    def _open(self, name: str, mode: str) -> RowFile:
        assert self._folder
        with file_errors():
            return RowFile(FileIO(self._folder / name, mode, opener=open_private), name)

    def _give_up_damaged(self) -> None:
        self._warn(f"The checkpoint {self._folder} is damaged, so its prompt is computed again.")
        self.discard()


def _stored(step: SequenceStep, number: int, file: RowFile) -> _Layer:
    before, after, rows = step.state[number], step.after[number], len(step.ids)
    caches = {}
    for count in {rows} if isinstance(before, KVCache) else {*step.marks, rows}:
        cache = after(count)
        if isinstance(cache, KVCache):
            arrays = cache.export(cache.offset - rows, cache.offset)
        else:
            arrays = [np.asarray(array) for array in cache.arrays]
        caches[count] = list(map(file.append, arrays))
    routes = zip(step.chosen.get(number, ()), (ID, WEIGHT), strict=False)
    return _Layer(caches, [file.append(array.astype(kind)) for array, kind in routes])


def _restored(before: Cache, layer: _Layer, file: RowFile) -> Callable[[int], Cache]:
    arrays = {count: tuple(map(file.read, blocks)) for count, blocks in layer.caches.items()}
    if isinstance(before, RecurrentState):
        return lambda count: RecurrentState(arrays[count])
    start, history, (rows, new) = before.offset, before.cut(before.offset), arrays.popitem()
    history.restore(new, start + rows)
    return lambda count: history.cut(start + count)


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, it does not raise where the disk fails."""
    return os.access(path, os.F_OK)
