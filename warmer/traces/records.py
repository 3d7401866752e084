"""The records of `router_trace.jsonl`, and those of one model as arrays."""

import codecs
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import numpy.typing as npt

from deltafin.tiers.errors import InputError
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.system.files import check_version
from deltafin.tiers.system.records import Versioned
from deltafin.warmer.traces.lines import Block, blocks, open_trace
from deltafin.warmer.traces.router_shape import RouterShape

VERSION = 1

Ids = npt.NDArray[np.integer]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class TraceRecord(msgspec.Struct, gc=False):
    """One layer of one pass. Upstream writes only `step`, `layer`, `ids` and the unused `w`."""

    layer: _Index
    ids: Annotated[list[_Index], msgspec.Meta(min_length=1)]
    """Flat: `top_k` for each row."""
    step: int = 0
    version: int = VERSION
    model: str | None = None
    config: str | None = None
    origin: str | None = None
    """Names the heat that has counted this record already."""
    request: str | int | None = None
    rejected: tuple[_Index, ...] = ()
    """The rows of drafted tokens that were not accepted."""


_DECODER = msgspec.json.Decoder(TraceRecord)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class TraceParser:
    """Parses one file's blocks. A crash leaves a torn line, and later runs append to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self.damaged = 0
        """Lines that were skipped, apart from a torn last one."""
        self.cause = ""
        """What was wrong with the first line that did not parse."""

    def __iter__(self) -> Iterator[list[TraceRecord]]:
        with open_trace(self.path) as stream:
            for block in blocks(stream):
                yield self.parse(block)[1]
        if not self.count:
            raise InputError(
                f"{self.path} holds no router trace ({self.cause or 'it has no line to read'}): "
                'name a file with lines such as {"step":0,"layer":1,"ids":[...]}.'
            )

    def parse(self, block: Block) -> tuple[Block, list[TraceRecord]]:
        """The block without a torn last line, and its records."""
        self.damaged += not block.data
        try:
            records = _DECODER.decode_lines(block.data)
        except _UNREADABLE:
            records = []
            *lines, last = block.data.split(b"\n")
            for line in lines:
                self.damaged += not self._parse_line(line, records)
            if not self._parse_line(last, records):
                block = Block(block.start, block.data[: -len(last)])
        check_version(self.path, max((r.version for r in records), default=0), VERSION)
        self.count += len(records)
        return block, records

    def _parse_line(self, line: bytes, records: list[TraceRecord]) -> bool:
        # Files that were joined have byte-order marks in the middle.
        line = line.removeprefix(codecs.BOM_UTF8)
        try:
            records += _DECODER.decode_lines(line)
        except _UNREADABLE as error:
            self.cause = self.cause or str(error)
            try:
                version = msgspec.json.decode(line, type=Versioned).version
            except _UNREADABLE:
                return False
            check_version(self.path, version, VERSION)
            return False
        return True


@dataclass(frozen=True)
class TraceRows:
    """Each accepted token's experts in each layer."""

    layers: Ids
    """[rows]: the layer's place among those with experts."""
    ids: Ids
    """[rows, top_k]"""
    before: Ids
    """[rows]: the row of the same token in the layer before, or -1."""


class ModelTrace:
    """Picks one model's rows out of a file's records, and refuses what cannot be that model's."""

    def __init__(
        self, path: Path, routing: RouterShape, origin: str = "", others: Collection[str] = ()
    ) -> None:
        """Leaves out what `origin` has counted, and records that name one of `others`."""
        self.records = TraceParser(path)
        self._routing = routing
        self._origin = origin
        self._others = others
        self._foreign: str | None = None
        self._is_found = False
        self._deepest = -1
        self._passes = 0

    def __iter__(self) -> Iterator[TraceRows]:
        for records in self.records:
            yield self.rows(records)
        self.check_found()

    def check_found(self) -> None:
        """Refuses the records so far if all were other models'."""
        if self._foreign is not None and not self._is_found:
            raise self._refusal(f"it was recorded from {short_name(self._foreign)}")

    def rows(self, records: list[TraceRecord]) -> TraceRows:
        records = self._own(records)
        top_k, places = self._routing.top_k, {n: i for i, n in enumerate(self._routing.layers)}
        # Each request's latest layers, since clients take turns and upstream splits long records.
        latest: dict[str | int | None, tuple[int, int, list[int], list[int]]] = {}
        layers: list[int] = []
        before: list[int] = []
        rejected: list[int] = []
        for record in records:
            place, (count, left) = places.get(record.layer), divmod(len(record.ids), top_k)
            if place is None:
                raise self._refusal(
                    f"it names layer {record.layer}, where the model has no experts"
                )
            if left:
                raise self._refusal(
                    f"a record has {len(record.ids)} ids, and the model picks {top_k} a token"
                )
            step, last, earlier, own = latest.get(record.request) or (-1, -1, [], [])
            if step != record.step or last != place:
                self._passes += place < last
                earlier, own = own if (step, last + 1) == (record.step, place) else [], []
                latest[record.request] = record.step, place, earlier, own
            first, paired = len(layers), earlier[len(own) : len(own) + count]
            before += paired if len(paired) == count else [-1] * count
            own += range(first, first + count)
            layers += [place] * count
            if record.rejected:
                rejected += [first + row for row in record.rejected if row < count]
        flat = chain.from_iterable(record.ids for record in records)
        ids = np.fromiter(flat, np.int32, len(layers) * top_k).reshape(-1, top_k)
        rows = TraceRows(np.array(layers, np.int32), ids, np.array(before, np.int32))
        if records:
            self._check(rows, is_named=records[0].model is not None)
        return _without(rows, rejected) if rejected else rows

    def _own(self, records: list[TraceRecord]) -> list[TraceRecord]:
        own = set()
        for name, config in {(record.model, record.config) for record in records}:
            if name is None or (
                self._routing.answers_to(name, config) and name not in self._others
            ):
                own.add((name, config))
                self._is_found = True
            else:
                self._foreign = name
        return [r for r in records if (r.model, r.config) in own and r.origin != self._origin]

    def _check(self, rows: TraceRows, is_named: bool) -> None:
        routing, ordered = self._routing, np.sort(rows.ids, axis=1)
        if (largest := int(ordered[:, -1].max())) >= routing.experts:
            raise self._refusal(
                f"it names expert {largest}, and the model has {routing.experts} a layer"
            )
        if (ordered[:, 1:] == ordered[:, :-1]).any():
            raise self._refusal(f"an expert comes twice among a token's {routing.top_k}")
        self._deepest = max(self._deepest, int(rows.layers.max()))
        # A smaller model's every record can fit. One pass may have been interrupted, but not all.
        if not is_named and self._passes >= 3 and self._deepest < len(routing.layers) - 1:
            raise self._refusal(
                f"its passes end at layer {routing.layers[self._deepest]}, "
                f"and the model's at {routing.layers[-1]}"
            )

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"{self.records.path} is not a trace of {short_name(self._routing.name)} ({reason}): "
            "name its model with --model."
        )


def _without(rows: TraceRows, rejected: list[int]) -> TraceRows:
    is_kept = np.ones(len(rows.layers), bool)
    is_kept[rejected] = False
    # The last entry is what -1 finds.
    renumbered = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1)
    return TraceRows(rows.layers[is_kept], rows.ids[is_kept], renumbered[rows.before[is_kept]])
