"""What the daemon says of its models and clients. It reads only what is in memory."""

import numpy as np

from deltafin.daemon.cache.model_cache import ModelCache, ModelStats
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.protocol.status import ClientReport, ModelReport, Rank
from deltafin.tiers.catalog.units import Kind


def report_model(stats: ModelStats, model_cache: ModelCache | None) -> ModelReport:
    size, expert_size, experts = 0, 0, []
    if model_cache:
        catalog, entries = model_cache.model.catalog, model_cache.table.entries
        units = [unit for unit, entry in entries.items() if entry.starts is not None]
        size = int(catalog.sizes[units].sum())
        every = catalog.of_kind(Kind.EXPERT)
        places = np.flatnonzero(np.isin(every, units))
        experts, expert_size = places.tolist(), int(catalog.sizes[every[places]].sum())
    usage = stats.usage
    return ModelReport(
        id=stats.id,
        name=stats.name,
        clients=len(model_cache.table.holders) if model_cache else 0,
        memory_bytes=size,
        expert_bytes=expert_size,
        experts_in_memory=experts,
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
    )


def report_client(client: ClientConnection) -> ClientReport:
    pid = client.identity.partition(b"-")[0]
    return ClientReport(
        pid=int(pid) if pid.isdigit() and len(pid) < 10 else None,
        model=client.name,
        leases=len(client.holder.leases),
        is_job=client.job is not None,
    )
