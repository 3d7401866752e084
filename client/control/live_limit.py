"""Says what limits the running requests now, from what their passes have lately measured."""

import shlex
from typing import Literal, NamedTuple

from deltafin.daemon.protocol import Report
from deltafin.daemon.protocol.activity import TimeShares
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import GIB, format_size

NOTICEABLE = 0.25
"""Of the time. Less waiting than this is not what limits the speed."""
SHRUNK = 0.9
"""Of `--memory`. A smaller cache has given way to other programs."""


class Limit(NamedTuple):
    kind: Literal["drive", "remote", "compute", "memory", "overhead"]
    text: str


def live_limit(report: Report, free_memory: int) -> Limit | None:
    """Of the client that waits most. None if no request has been computing."""
    loads = [(load, model.name) for model in report.models for load in model.loads]
    if not loads:
        return None
    load, name = max(loads, key=lambda each: each[0].waiting)
    if load.waiting >= NOTICEABLE:
        return _of_waiting(load, name, report, free_memory)
    if load.overhead > load.computing:
        said = f"Deltafin's own work between the kernels takes {load.overhead:.0%} of the time."
        return Limit("overhead", f"{said} Requests that run together share it, and so do drafts.")
    said = "Computing limits it: the weights arrive faster than they are multiplied."
    return Limit("compute", f"{said} A faster drive would not help; closing busy programs may.")


def _of_waiting(load: TimeShares, name: str, report: Report, free_memory: int) -> Limit:
    waits = f"{load.waiting:.0%} of the time goes on waiting for weights"
    drive, remote = (load.rates.get(tier, 0) for tier in ("drive", "remote"))
    if is_hosted(name):
        said = f"The network limits it: {waits} from another machine."
        return Limit("remote", f"{said} More memory here would keep more of them.")
    # A download is so much slower than a read that a small part of the bytes is most of the wait.
    if remote * 100 > drive:
        command = f"deltafin setup {shlex.quote(short_name(name))} --full"
        said = f"The network limits it: {waits} that are downloaded."
        return Limit("remote", f"{said} `{command}` ends that.")
    if not drive:
        said = f"The daemon limits it: {waits} that are in memory."
        return Limit("overhead", f"{said} Closing other busy programs may help.")
    setting, budget = report.memory_setting, report.memory_budget
    if setting and report.memory_used > SHRUNK * budget:
        said = f"Memory limits it: {waits} that a cache of {format_size(budget)} cannot keep."
        if budget < SHRUNK * setting:
            return Limit("memory", f"{said} Close other programs, so that it can grow.")
        if free_memory > max(budget / 2, 2 * GIB):
            return Limit("memory", f"{said} Raise --memory: {format_size(free_memory)} is free.")
    said = f"The drives limit it: {waits}, which come at {format_size(drive)}/s."
    return Limit("drive", f"{said} More memory or another drive would help.")
