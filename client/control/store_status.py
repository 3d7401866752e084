"""The state of a home's store: what its files say, joined with what its daemon says."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from deltafin.client.control.launch import ask_daemon
from deltafin.client.control.server_records import ServerRecord, find_servers
from deltafin.client.control.service import installed_service
from deltafin.daemon.protocol import Address, Report, find_daemon
from deltafin.daemon.protocol.status import ModelReport, Rank
from deltafin.daemon.settings import find_home
from deltafin.tiers.drives.health import Health
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.system.hung_calls import HungCallGuard

if TYPE_CHECKING:
    from deltafin.tiers.catalog.payload import Mask
    from deltafin.tiers.catalog.units import Catalog
    from deltafin.tiers.census import Holding, Survey
    from deltafin.tiers.recovery.strays import Stray

PATIENCE_S = 2.0
TIERS = ("memory", "drive", "remote")
PLACES = b".lmM"
"""An expert's letter: remote, local, only in memory, or local and in memory."""


@dataclasses.dataclass(frozen=True)
class Use:
    """Of a model, since the daemon started."""

    bytes_in_memory: int
    experts_in_memory: int
    expert_uses: dict[str, int]
    bytes_used: dict[str, int]
    guesses_read: int
    guesses_used: int
    precision: dict[str, list[Rank]]


@dataclasses.dataclass(frozen=True)
class ModelState:
    holding: "Holding"
    use: Use
    places: dict[int, str]
    reports: Sequence[ModelReport] = ()
    """The daemon's, of each form or share of it."""


@dataclasses.dataclass(frozen=True)
class State:
    home: Home
    service: str | None
    address: Address | None
    report: Report | None
    problem: str | None
    """Why a running daemon gave no report."""
    drives: list[Health] | None = None
    models: list[ModelState] | None = None
    strays: Sequence["Stray"] = ()
    servers: Sequence[ServerRecord] = ()

    def as_dict(self) -> dict[str, Any]:
        daemon = None
        if self.address:
            # What it says of models and drives is in the lists of those.
            told = msgspec.structs.asdict(self.report) if self.report else {}
            apart = "models", "drives", "rates", "drive_rates"
            daemon = {name: told[name] for name in told if name not in apart}
            for name in ("pid", "release", "is_service"):
                daemon[name] = getattr(self.address, name)
            daemon["problem"] = self.problem
        result = {"daemon": daemon, "home": str(self.home.root), "service": self.service}
        result["server"] = self.servers[0].as_dict() if self.servers else None
        lists: dict[str, Any] = {}
        if self.models is not None:
            models = [m.holding.as_dict() | vars(m.use) | {"map": m.places} for m in self.models]
            lists = {"drives": self.drives, "models": models}
            lists["strays"] = [{"id": each.id, "problem": each.problem} for each in self.strays]
        return dict(msgspec.to_builtins(result | lists, str_keys=True))


def status(home: str | Path | None = None) -> dict[str, Any]:
    """What `deltafin status --json` prints. It starts no daemon, and writes nothing."""
    return StatusReader(home).look().as_dict()


class StatusReader:
    """Can look again and again: it spends at most `listing_share` of the time on the drives."""

    def __init__(
        self, home: str | Path | None = None, with_models: bool = True, listing_share: float = 0.1
    ) -> None:
        guard = HungCallGuard("The home folder's drive", PATIENCE_S)
        self._home = guard.call(lambda: find_home(home))
        self._guard = HungCallGuard(f"The drive of the home folder {self._home.root}", PATIENCE_S)
        self._with_models, self._listing_share = with_models, listing_share
        self._survey: Survey | None = None
        self._survey_due = 0.0

    def look(self) -> State:
        home, report, problem = self._home, None, None
        address = self._guard.call(lambda: find_daemon(home))
        try:
            report = ask_daemon(home, PATIENCE_S) if address else None
            address = address if report else None
        except DaemonError as error:
            problem = str(error)  # The models can be counted without it.
        service = installed_service(home)
        state = State(home, service.manager if service else None, address, report, problem)
        state = dataclasses.replace(state, servers=self._guard.call(lambda: find_servers(home)))
        if not self._with_models:
            return state
        # The daemon may be denied a drive that this process can read, and knows which ones hang.
        faulty = {drive.path: drive for drive in report.drives if drive.problem} if report else {}
        found = self._surveyed([path for path in faulty if faulty[path].state == "hung"])
        drives = [each if each.problem else faulty.get(each.path, each) for each in found.drives]
        reports = report.models if report else []
        models = [_join(each, found.units.get(each.id), reports) for each in found.holdings]
        return dataclasses.replace(state, drives=drives, models=models, strays=found.strays)

    def _surveyed(self, hung: list[str]) -> "Survey":
        from deltafin.tiers.census import survey  # `deltafind status` does without NumPy.

        if self._survey is None or time.monotonic() >= self._survey_due:
            started = time.monotonic()
            self._survey = survey(self._home, hung)
            self._survey_due = started + (time.monotonic() - started) / self._listing_share
        return self._survey


def _join(
    holding: "Holding", units: "tuple[Catalog, Mask] | None", reports: Sequence[ModelReport]
) -> ModelState:
    # In another form, the daemon has the model under a longer id.
    own = [report for report in reports if report.id.startswith(holding.id)]
    cached = {expert for report in own for expert in report.experts_in_memory}
    use = Use(
        bytes_in_memory=sum(report.memory_bytes for report in own),
        experts_in_memory=len(cached),
        expert_uses={tier: sum(r.expert_uses.get(tier, 0) for r in own) for tier in TIERS},
        bytes_used={tier: sum(r.bytes_used.get(tier, 0) for r in own) for tier in TIERS},
        guesses_read=sum(report.guesses_read for report in own),
        guesses_used=sum(report.guesses_used for report in own),
        precision=max(own, key=lambda r: sum(r.expert_uses.values())).precision if own else {},
    )
    return ModelState(holding, use, _places(*units, cached) if units else {}, own)


def _places(catalog: "Catalog", local: "Mask", cached: set[int]) -> dict[int, str]:
    import numpy as np

    ranges = catalog.expert_ranges
    first = min((units.start for units in ranges.values()), default=0)
    codes = local.astype(np.uint8)
    codes[first + np.fromiter(cached, np.int64)] += 2
    letters = np.frombuffer(PLACES, np.uint8)[codes].tobytes().decode()
    return {layer: letters[units.start : units.stop] for layer, units in ranges.items()}
