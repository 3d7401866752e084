"""The one memory budget, divided between the models in use and the clients' own state."""

import logging
from collections.abc import Callable, Iterable

from deltafin.daemon.cache.budget import Budget, divide, headroom
from deltafin.daemon.cache.model_cache import CacheResources, ModelCache
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol import Plan, Reserve
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.system.machine import MemoryReading

log = logging.getLogger(__name__)


class Cache:
    def __init__(
        self,
        resources: CacheResources,
        setting: int | None,
        read_memory: Callable[[], MemoryReading],
    ) -> None:
        self.resources = resources
        self.budget = Budget(setting, read_memory())
        self.models: dict[tuple[str, bool], ModelCache] = {}
        """By the model's id, and whether its clients take packed units."""
        self.is_resting = False
        """Nobody has asked for anything in a while, so all memory is given back."""
        self._read_memory = read_memory
        self._reserves: dict[bytes, Reserve] = {}

    def for_model(self, model: OpenModel, packs: bool) -> ModelCache:
        if (model.id, packs) not in self.models:
            self.models[model.id, packs] = ModelCache(model, packs, self.resources)
        return self.models[model.id, packs]

    def admit(
        self, client: bytes, model_cache: ModelCache, more_slots: int, request: Reserve
    ) -> None:
        """Plans the budget with a client's new reserve, or raises and changes nothing."""
        reserves = self._reserves | {client: request}
        reading, used = self._read_memory(), self.resources.segments.used
        least = self._least() + more_slots * model_cache.model.slot_size
        setting = self.budget.setting
        if setting is not None and least > setting:
            others = any(other != client for other in reserves)
            raise BudgetError(_too_small(setting, least, others, setting == request.memory))
        if more_slots > 0 and least > reading.total:
            raise BudgetError(
                f"This needs {format_size(least)} of cache, and this machine has "
                f"{format_size(reading.total)}: ask for fewer experts at once."
            )
        growth = sum(reserve.growth for reserve in reserves.values())
        free = reading.available + used - headroom(reading.total) // 2
        # The others' growth counts too, except against one that asks for no more than it had.
        before = self._reserves.get(client, Reserve(0))
        if request.growth > before.growth and growth + least > free:
            raise BudgetError(
                f"This needs {format_size(request.growth + least)} more memory, and "
                f"{format_size(max(0, free - growth + request.growth))} is free: close other "
                "programs, or use a shorter prompt or a smaller model."
            )
        # As above, the others count only against one that grows.
        state = _on_gpu(reserves.values()) if request.state > before.state else request.state
        if request.device is not None and state + least > request.device:
            raise BudgetError(
                f"This needs {format_size(state + least)}, and the GPU can use "
                f"{format_size(request.device)}: use a shorter prompt or a smaller model."
            )
        self._reserves = reserves
        model_cache.prepare(for_spine=not request.experts_only)
        self._plan(reading)

    def change_setting(self, setting: int | None) -> None:
        """The reserves stay, even if they exceed it."""
        self.budget.setting = setting
        self.budget.start_afresh()
        self._plan(self._read_memory())
        self.rebalance()

    def drop(self, model: OpenModel) -> None:
        """Takes a model's units out of memory. Clients that use it read them anew."""
        for model_cache in self.models.values():
            if model_cache.model.manifest == model.manifest:  # With either spine.
                model_cache.prepare(for_spine=False)
                model_cache.set_quota(0)
        self.rebalance()

    def forget(self, client: bytes) -> None:
        self._reserves.pop(client, None)

    def plan_for(self, model_cache: ModelCache) -> Plan:
        model, layout = model_cache.model, model_cache.layout
        sizes, pinned = model.catalog.sizes, layout.pinned()
        is_streamed = len(pinned) < len(layout.rooms.spine)
        experts = sizes[model.own(Kind.EXPERT)][: 0 if is_streamed else layout.slots]
        reading = self._read_memory()
        return Plan(
            cache=layout.planned_size,
            pinned=int(sizes[pinned].sum()),
            experts=int(experts.sum()),
            setting=self.budget.setting,
            budget=self.resources.limit,
            available=reading.available + self.resources.segments.used,
            headroom=headroom(reading.total),
        )

    def follow_pressure(self, now: float) -> None:
        if self.is_resting:
            self.budget.start_afresh()
        before = self.budget.size
        growth = sum(reserve.growth for reserve in self._reserves.values())
        self.budget.follow(self._read_memory(), self.resources.segments.used, growth, now)
        if self.budget.size < min(before, self.resources.segments.used):
            log.warning("Memory is short: the cache shrinks to %s", format_size(self.budget.size))
            note = "Memory is short, so the cache shrinks and answers may be slower for a while."
            for model_cache in self.models.values():
                self.resources.warn(model_cache, note)

    def rebalance(self) -> None:
        self.resources.limit = max(0 if self.is_resting else self.budget.size, self._least())
        models = list(self.models.values())
        quotas = divide(self.resources.limit, [model_cache.need() for model_cache in models])
        for model_cache, quota in zip(models, quotas, strict=True):
            model_cache.set_quota(quota)
            if model_cache.is_empty:
                self.models.pop((model_cache.model.id, model_cache.packs)).close()

    def _plan(self, reading: MemoryReading) -> None:
        reserves = self._reserves.values()
        devices = [max(0, r.device - _on_gpu(reserves)) for r in reserves if r.device is not None]
        growth = sum(reserve.growth for reserve in reserves)
        self.budget.plan(reading, self.resources.segments.used, growth, min(devices, default=None))

    def _least(self) -> int:
        return sum(s.table.reserved * s.model.slot_size for s in self.models.values())


def _on_gpu(reserves: Iterable[Reserve]) -> int:
    """Clients share the GPU's working set, with each other as with the cache."""
    return sum(reserve.state for reserve in reserves if reserve.device is not None)


def _too_small(setting: int, least: int, with_others: bool, is_own: bool) -> str:
    what = "one step of each of its clients" if with_others else "one step of this model"
    stop = "" if is_own and not with_others else "run `deltafind stop`, then "
    return (
        f"A memory budget of {format_size(setting)} is too small for {what}: "
        f"{stop}use --memory {format_need(least).replace(' ', '')} or more."
    )
