"""The passes that clients report: checked against their model, and written to a full trace."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.routes import ID, WEIGHT, Routed
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import DaemonError, DeltafinError
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.traces.writer import TraceWriter

TRACE = "router_trace.jsonl"


@dataclass(frozen=True)
class RoutedPass:
    """A `Routed` that is known to fit its model."""

    told: Routed
    ids: npt.NDArray[np.uint16]
    """[rows, layers, top_k]"""
    weights: npt.NDArray[np.float32] | None


def checked(routed: Routed, catalog: Catalog) -> RoutedPass:
    ranges, layers = catalog.expert_ranges, routed.layers
    width = len(layers) * routed.top_k
    rows, rest = divmod(len(routed.ids), max(1, width * np.dtype(ID).itemsize))
    if not (width and rows) or rest or len(routed.weights) not in (0, 2 * len(routed.ids)):
        raise DaemonError("Routes must have whole rows of ids, and a weight for each or for none.")
    if layers != list(ranges) and (len(layers) > 1 or layers[0] not in ranges):
        raise DaemonError("Routes must be of one layer with experts, or of all in their order.")
    described = {len(routed.requests), len(routed.positions)}
    if described not in ({0}, {rows}) or any(row >= rows for row in routed.rejected):
        raise DaemonError(f"Routes name other rows than the {rows} that they have.")
    shape, experts = (rows, len(layers), routed.top_k), len(ranges[layers[0]])
    ids = np.frombuffer(routed.ids, ID).reshape(shape)
    if routed.top_k > experts or ids.max() >= experts:
        raise DaemonError(f"A layer has only {experts} experts.")
    weights = np.frombuffer(routed.weights, WEIGHT).reshape(shape) if routed.weights else None
    return RoutedPass(routed, ids, weights)


class Tracing:
    """One client's full trace. All but its making is for the recorder's thread."""

    def __init__(self, client: str, new_writer: Callable[[], TraceWriter]) -> None:
        self._client = client
        self._new_writer = new_writer
        self._open: tuple[TraceWriter, RouterShape] | None = None
        self.problem: str | None = None

    def write(self, model: OpenModel, passes: list[RoutedPass]) -> None:
        if self._open is None:
            try:
                router = RouterShape.of(model.manifest.name, model.folder)
            except DeltafinError as error:
                self.problem = f"No trace is written. {error}"
                return
            self._open = self._new_writer(), router
        writer, router = self._open
        for one in passes:
            told = one.told
            for rows, (place, layer) in itertools.product(_runs(told), enumerate(told.layers)):
                writer.write(
                    router,
                    model.heat.origin,
                    request=f"{self._client}-{told.requests[rows.start]}",
                    step=told.step,
                    layer=layer,
                    position=told.positions[rows.start],
                    ids=one.ids[rows, place],
                    weights=None if one.weights is None else one.weights[rows, place],
                    rejected=[r - rows.start for r in told.rejected if rows.start <= r < rows.stop],
                )

    def close(self) -> str | None:
        """Waits for the file, and says why it is incomplete if it is. `write` opens it again."""
        if self._open:
            (writer, _), self._open = self._open, None
            writer.close()
            self.problem = writer.failure or self.problem
        return self.problem


def _runs(told: Routed) -> list[slice]:
    """A record has one request's consecutive positions."""
    places = enumerate(zip(told.requests, told.positions, strict=True))
    runs = itertools.groupby(places, lambda item: (item[1][0], item[1][1] - item[0]))
    return [slice(rows[0][0], rows[-1][0] + 1) for rows in (list(run) for _, run in runs)]
