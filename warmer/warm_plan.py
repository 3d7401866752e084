"""What `deltafin warm` would fetch. It reads the home, writes nothing and needs no daemon."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.census import Holding, survey
from deltafin.tiers.errors import DeltafinError, ModelError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.names.host_share import HostShare
from deltafin.tiers.names.origin import Origin, short_name
from deltafin.warmer.follows import Scores
from deltafin.warmer.heat import Heat, count_uses
from deltafin.warmer.ranking import Ranking, rank
from deltafin.warmer.trace_watcher import take_in, trace_files
from deltafin.warmer.traces.records import Ids, ModelTrace
from deltafin.warmer.traces.router_shape import RouterShape


@dataclass(frozen=True)
class WarmPlan:
    holding: Holding
    catalog: Catalog
    routing: RouterShape
    ranking: Ranking
    scores: Scores
    uses: Ids
    """Each expert's in the traces that were named."""
    free: int
    """Bytes on the drives."""
    warnings: list[str]

    @property
    def units(self) -> list[int]:
        return list((self.ranking.experts + self.catalog.first_expert).tolist())

    @property
    def bytes(self) -> int:
        return int(self.catalog.sizes[self.units].sum())

    def experts(self) -> list[tuple[int, int, float]]:
        """Layer, id and score, the best first."""
        layers, count, numbers = self.routing.layers, self.routing.experts, self.ranking.experts
        scored = zip(numbers.tolist(), self.scores[numbers].tolist(), strict=True)
        return [(layers[number // count], number % count, score) for number, score in scored]


def make_plan(
    home: Home, name: str, traces: Sequence[Path] = (), budget: int | None = None
) -> WarmPlan:
    found = survey(home)
    holding = next((h for h in found.holdings if h.source == name and h.revision), None)
    models = Registry(home.models)
    if holding and holding.problem and not models.find(name):
        raise StoreError(f"{holding.name}: {holding.problem}")
    if not (manifest := models.find(name)):
        if Origin(name).is_folder:
            raise ModelError(
                f"{name} is a folder, which is read in place and needs no warming: "
                "name a streaming install with --model."
            )
        short = short_name(name)
        raise ModelError(f"{short} is not installed: run `deltafin setup {short} --stream` first.")
    folder = models.folder(manifest)
    holding = next((holding for holding in found.holdings if holding.id == manifest.id), None)
    if holding is None or manifest.id not in found.units:
        raise StoreError((holding and holding.problem) or f"{name} was removed: set it up again.")
    (catalog, local), routing = found.units[manifest.id], RouterShape.of(name, folder)
    problems = [holding.problem, *(drive.problem for drive in found.drives)]
    warnings = [problem for problem in problems if problem]

    heat = Heat(catalog, folder)
    # What a daemon would have counted by now. It logs the files that it cannot use.
    for file in trace_files(home.traces):
        with contextlib.suppress(DeltafinError):
            others = {other.source for other in found.holdings} - {name}
            take_in(ModelTrace(file.path, routing, heat.origin, others), heat)
    uses = np.zeros(heat.values.shape, np.int64)
    for path in dict.fromkeys(traces):
        trace = ModelTrace(path, routing)
        for rows in trace:
            uses += count_uses(rows, uses.shape)
        if damaged := trace.records.damaged:
            cause = trace.records.cause or "too long"
            warnings.append(f"Lines of {path} are skipped, {damaged:,} in all ({cause}).")
    # Not their sum: heat may hold the very same uses, counted live or left by an earlier fetch.
    scores = np.maximum(heat.values, uses).astype(np.float32).ravel()
    heat.raise_to(uses)
    if holding.share:
        scores *= owned_by(HostShare.parse(holding.share), catalog)[-len(scores) :]

    size, room = catalog.expert_size, None
    if holding.cap is not None:
        stored, each = holding.stored
        room = max(0, holding.cap - stored) // each
    most = None if budget is None else budget // size
    ranking = rank(scores, heat.values.ravel(), local[-len(scores) :], most, room)
    free = sum(drive.free for drive in found.drives)
    return WarmPlan(holding, catalog, routing, ranking, scores, uses.ravel(), free, warnings)
