"""The rows of `make bench`: their JSON file and their Markdown table."""

import statistics
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.measuring import spread
from deltafin.tiers.system.files import check_version

VERSION = 1


class Row(msgspec.Struct, kw_only=True):
    name: str
    title: str
    unit: str
    ours: list[float]
    peers: dict[str, list[float]]
    """Each run's figure, for every setting or limit that was tried. The hardest one counts."""
    target: float | None = None
    is_time: bool = False
    """Then less is better, and the target is a ceiling."""
    is_share: bool = False
    """Then the peers are physical limits."""
    checked: str
    """What was checked in every run, in a sentence or two."""
    details: dict[str, Any] = {}
    when: str = ""

    @property
    def peer(self) -> str:
        best = min if self.is_time else max
        return best(self.peers, key=lambda name: statistics.median(self.peers[name]))

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.peers[self.peer])

    @property
    def ratio_range(self) -> tuple[float, float]:
        """From our worst run against the peer's best, to the reverse."""
        theirs = self.peers[self.peer]
        return min(self.ours) / max(theirs), max(self.ours) / min(theirs)

    @property
    def is_void(self) -> bool:
        """Nothing beats a limit, so the drive was slower while that was measured."""
        return self.is_share and self.ratio > 1

    @property
    def is_met(self) -> bool:
        if self.target is None or self.is_void:
            return not self.is_void
        return self.ratio < self.target if self.is_time else self.ratio >= self.target

    def show(self, ratio: float) -> str:
        return f"{ratio:.0%}" if self.is_share else f"{ratio:.2f}x"


class Results(msgspec.Struct):
    machine: dict[str, str]
    rows: list[Row]
    version: int = VERSION

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load_results(path: Path) -> Results:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=dict)
        check_version(path, record.get("version", 0), VERSION)
        return msgspec.convert(record, Results)
    except (OSError, msgspec.MsgspecError) as error:
        raise SystemExit(f"Cannot read the results in {path} ({error}).") from None


def markdown(rows: list[Row]) -> str:
    lines = [
        "| Case | Deltafin | Against | Its figure | Ratio | Target |",
        "|---|--:|---|--:|--:|---|",
    ]
    for row in rows:
        target = ""
        if row.target is not None:
            bound = f"{row.target:.0%}" if row.is_share else f"{row.target:.3}x"
            verdict = "met" if row.is_met else "**missed**"
            verdict = "**void**, as the limit was measured too low" if row.is_void else verdict
            target = f"{'under ' * row.is_time}{bound}: {verdict}"
        ours, theirs = _figure(row.ours), _figure(row.peers[row.peer])
        cells = f"{row.title}, {row.unit}", ours, row.peer, theirs, row.show(row.ratio), target
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"- {row.title}: {row.checked}" for row in rows)])


def _figure(values: list[float]) -> str:
    middle = statistics.median(values)
    return spread(values, 0 if middle >= 100 else 1 if middle >= 10 else 2)
