"""The data of the page's Store view: the status, and what happens in the store right now."""

import threading
import time
from pathlib import Path
from typing import Any

from deltafin.client.control.live_limit import live_limit
from deltafin.client.control.store_status import TIERS, ModelState, State, StatusReader
from deltafin.tiers.home import Home
from deltafin.tiers.system.machine import read_memory

LISTING_SHARE = 0.02
"""Of the time. Listing the drives holds the GIL, which the model's thread needs."""


class StoreView:
    def __init__(self, home: Home | Path) -> None:
        root = home.root if isinstance(home, Home) else home
        self._reader = StatusReader(root, listing_share=LISTING_SHARE)
        self._lock = threading.Lock()
        self._latest: tuple[float, State] | None = None

    def look(self) -> dict[str, Any]:
        """`deltafin status --json` and more. It blocks, and any thread may call it."""
        state = self._state()
        view, report = state.as_dict(), state.report
        for shown, model in zip(view["models"], state.models or [], strict=True):
            shown |= _lately(model)
        for drive in view["drives"]:
            drive["rate"] = report.drive_rates.get(drive["path"], 0.0) if report else 0.0
        rates = dict.fromkeys(TIERS, 0.0)
        limit = None
        if report:
            loads = [load for model in report.models for load in model.loads]
            rates |= report.rates | {"memory": sum(it.rates.get("memory", 0.0) for it in loads)}
            limit = live_limit(report, read_memory().available) if loads else None
        return view | {"rates": rates, "limit": limit._asdict() if limit else None}

    def _state(self) -> State:
        asked_at = time.monotonic()
        with self._lock:
            # Those who waited for another's look share it, or a slow daemon would pile them up.
            if not self._latest or self._latest[0] <= asked_at:
                state = self._reader.look()
                self._latest = time.monotonic(), state
            return self._latest[1]


def _lately(model: ModelState) -> dict[str, Any]:
    reports = model.reports
    return {
        "routed": {str(layer): list(ids) for report in reports for layer, ids in report.routed},
        "recent_uses": {tier: sum(r.recent_uses.get(tier, 0) for r in reports) for tier in TIERS},
    }
