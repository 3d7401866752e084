"""A trace as the requests that a cache would meet. It needs no model."""

import contextlib
import zipfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.origin import ALIASES, short_name
from deltafin.warmer.traces.records import Ids, TraceParser

MOST_USES = 1_500_000
"""1,000 of K3's tokens. Belady needs the whole future in memory, and more would take minutes."""
MOST_EXPERTS = 4_000_000

_K3_LAYERS = tuple(range(1, 93))
_K3_MODELS = ALIASES["kimi-k3"], ALIASES["kimi-k3.1"], None
_K3_EXPERT_BYTES = 17_547_264


@dataclass(frozen=True)
class Workload:
    layers: tuple[int, ...]
    """Those with experts, by the model's numbers."""
    experts: int
    """In each layer. A JSON trace tells only the highest that was used."""
    visited: Ids
    """Each request's layer."""
    ends: Ids
    """Where each request's experts end in `ids`."""
    ids: Ids
    model: str | None = None
    is_cut: bool = False
    """The trace goes on beyond `MOST_USES`."""

    @cached_property
    def keys(self) -> Ids:
        """For each of `ids`, a number that also tells the layers apart."""
        layers = np.repeat(self.visited.astype(np.int64), np.diff(self.ends, prepend=0))
        return layers * self.experts + self.ids

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.keys))

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        """Each layer of each pass, and its experts in the recorded order, each once."""
        start = 0
        for layer, end in zip(self.visited.tolist(), self.ends.tolist(), strict=True):
            yield layer, self.ids[start:end].tolist()
            start = end


def load_workload(path: Path, model: str | None = None) -> Workload:
    """`model` picks from a trace of several."""
    is_archive = path.is_file() and (path.suffix.lower() == ".npz" or _starts_with(path, b"PK"))
    workload = _from_archive(path, model) if is_archive else _from_lines(path, model)
    if len(workload.layers) * workload.experts > MOST_EXPERTS:
        raise InputError(f"{path} names expert {workload.experts - 1}, which no model has.")
    return workload


def _starts_with(path: Path, start: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(start)) == start
    except OSError:
        return False


def _from_archive(path: Path, model: str | None) -> Workload:
    try:
        with zipfile.ZipFile(path), np.load(path) as archive:
            routes, first = archive["experts"], int(archive.get("first_layer", 0))
            tokens, layers, top_k = routes.shape
            experts = max(int(archive.get("num_experts", 0)), int(routes.max()) + 1)
            ordered = np.sort(routes)
            if routes.dtype.kind not in "iu" or routes.min() < 0 or not np.diff(ordered).all():
                raise ValueError("its ids are not distinct whole numbers")
    except Exception as error:  # A damaged archive fails in many ways.
        raise InputError(
            f"{path} is not a router trace ({error}): "
            "an .npz needs the array `experts`, of [token, layer, top_k]."
        ) from error
    kept, numbers = min(tokens, MOST_USES // (layers * top_k) or 1), range(first, first + layers)
    ends = np.arange(1, kept * layers + 1) * top_k
    ids = routes[:kept].ravel().astype(np.int64)
    return Workload(
        tuple(numbers), experts, np.tile(numbers, kept), ends, ids, model, kept < tokens
    )


def _from_lines(path: Path, model: str | None) -> Workload:
    """Rejected drafts count here, since their experts were read."""
    visited, ends, ids = array("i"), array("i"), array("i")
    names: dict[str | None, None] = {}
    previous = None
    for record in (record for records in TraceParser(path) for record in records):
        name = record.model and ALIASES.get(record.model, record.model)
        names[name] = None
        if model and name not in (model, None):
            continue
        if len(ids) >= MOST_USES:
            break
        # Upstream splits a long record.
        if (key := (record.request, record.step, record.layer)) == previous:
            visited.pop(), ends.pop()
            start = ends[-1] if ends else 0
            ids[start:] = array("i", dict.fromkeys([*ids[start:], *record.ids]))
        else:
            ids.extend(dict.fromkeys(record.ids))
        visited.append(record.layer)
        ends.append(len(ids))
        previous = key
    named = [name for name in names if name]
    if not ids or (len(named) > 1 and not model):
        raise InputError(
            f"{path} was recorded from {' and '.join(map(short_name, named))}: "
            "name one model of the trace with --model."
        )
    arrays = np.array(visited), np.array(ends), np.array(ids)
    model = model or next(iter(named), None)
    return Workload(
        tuple(sorted(set(visited))), max(ids) + 1, *arrays, model, len(ids) >= MOST_USES
    )


def telling_sizes(trace: Workload) -> list[int]:
    """Doubling from a quarter of a token's experts, up to the cache that holds all."""
    token = int(np.diff(trace.ends, prepend=0).min()) * len(trace.layers)
    first = max(1, token // 4)
    doubled = (first << times for times in range(trace.distinct.bit_length()))
    return [*(size for size in doubled if size < trace.distinct), trace.distinct]


def expert_bytes(home: Home, trace: Workload) -> int | None:
    """From an installed model that the trace names or fits. K3's is known without one."""
    models, sizes = Registry(home.models), set()
    for manifest in models.manifests():
        if trace.model in (manifest.name, None):
            with contextlib.suppress(StoreError):
                catalog = models.catalog(manifest)
                ranges = catalog.expert_ranges
                if tuple(ranges) == trace.layers and trace.experts <= len(ranges[trace.layers[0]]):
                    sizes.add(_expert_size(catalog, Install(models.folder(manifest))))
    if not sizes and trace.layers == _K3_LAYERS and trace.model in _K3_MODELS:
        return _K3_EXPERT_BYTES
    return sizes.pop() if len(sizes) == 1 else None


def _expert_size(catalog: Catalog, install: Install) -> int:
    sizes = Packing(catalog).sizes_if(install.has_packed)
    return catalog.mean_size(Kind.EXPERT, sizes)
