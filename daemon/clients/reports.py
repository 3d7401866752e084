"""What the daemon says of its models and clients. It reads only what is in memory."""

from collections.abc import Iterable

from deltafin.daemon.cache.model_cache import ModelCache, ModelStats
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.protocol.status import ClientReport, ModelReport, Rank
from deltafin.tiers.catalog.units import Kind


def report_model(stats: ModelStats, caches: Iterable[ModelCache]) -> ModelReport:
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
    )


def report_client(client: ClientConnection) -> ClientReport:
    pid = client.identity.partition(b"-")[0]
    return ClientReport(
        pid=int(pid) if pid.isdigit() and len(pid) < 10 else None,
        model=client.name,
        leases=len(client.holder.leases),
        is_job=client.job is not None,
    )
