"""What the daemon says of its models and clients. It reads only what is in memory."""

from collections.abc import Iterable

import msgspec

from deltafin.daemon.cache.model_cache import ModelCache, ModelStats
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.clients.recent import RecentWork
from deltafin.daemon.protocol.status import ClientReport, ModelReport, Rank, RequestReport
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.drive import Drive


def report_model(
    stats: ModelStats,
    caches: Iterable[ModelCache],
    clients: Iterable[ClientConnection],
    recent: RecentWork,
    now: float,
) -> ModelReport:
    own = [each for each in caches if each.model.id == stats.id]
    size, expert_size, experts = 0, 0, set()
    for model_cache in own:
        first = int(model_cache.model.catalog.of_kind(Kind.EXPERT)[0])
        for unit, entry in model_cache.table.entries.items():
            if entry.starts is not None:
                size += model_cache.size_of(entry)
                if unit >= first:
                    experts.add(unit - first)
                    expert_size += model_cache.size_of(entry)
    usage = stats.usage
    return ModelReport(
        id=stats.id,
        name=stats.name,
        clients=sum(len(each.table.holders) for each in own),
        memory_bytes=size,
        expert_bytes=expert_size,
        experts_in_memory=sorted(experts),
        expert_uses=dict(usage.experts),
        bytes_used=dict(usage.bytes),
        guesses_read=usage.guesses_read,
        guesses_used=usage.guesses_used,
        refilled=usage.refilled,
        precision={
            basis.value: [
                Rank(int(scores[rank].right), int(scores[rank].judged))
                for rank in range(max(scores, default=-1) + 1)
            ]
            for basis, scores in stats.precision.totals.items()
        },
        recent_uses=recent.uses(stats.id),
        routed=recent.routed(stats.id, now),
        loads=[client.load for client in clients if client.load and client.model_cache in own],
    )


def report_drive_rates(
    recent: RecentWork, drives: Iterable[Drive], caches: Iterable[ModelCache]
) -> dict[str, float]:
    """What no drive has counted was read in place, and goes to the drive with those folders."""
    rates = recent.drives.rates()
    in_place = max(0.0, recent.tiers.rates().get("drive", 0.0) - sum(rates.values()))
    models = (each.model.original or each.model for each in caches if each.table.holders)
    devices = {device for model in models for device in model.source.devices}
    if drive := next((each for each in drives if devices == {each.space.device}), None):
        rates[drive.name] = rates.get(drive.name, 0.0) + in_place
    return rates


def report_client(client: ClientConnection) -> ClientReport:
    return ClientReport(
        pid=client.pid,
        model=client.name,
        leases=len(client.holder.leases),
        is_job=client.job is not None,
    )


def report_requests(client: ClientConnection) -> list[RequestReport]:
    return [
        RequestReport(**msgspec.structs.asdict(activity), pid=client.pid, model=client.name)
        for activity in client.requests
    ]
