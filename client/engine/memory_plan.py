"""The client's own memory: what it declares to the daemon, and its room for prompts."""

import contextlib
import shutil
from collections.abc import Iterator

import numpy as np

from deltafin.client.engine import memory_needs
from deltafin.client.engine.prompt_plan import PromptPlan, PromptRoom, chunk_within, whole_within
from deltafin.client.footprint import ALONE, Claim, Footprint
from deltafin.client.observer import Observer
from deltafin.client.store.client import StoreClient
from deltafin.client.weights.device_cache import DeviceCache
from deltafin.client.weights.weights import SLOTS_PER_STEP
from deltafin.daemon.protocol import Plan
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.sizes import GIB, format_size

QUIET_CHANGE = 0.02  # Free memory flickers, and the cache with it.
DISK_SHARE = 2
"""A prompt's files may take this part of the free disk."""
TRANSFERS = 32
"""Units on their way to a GPU, or in use there: one batch, and two groups of work."""


def gpu_room(memory: int, state: int, slot_size: int) -> int:
    """For weights to keep on a GPU that had `memory` free. A margin is left to MLX and others."""
    return max(0, memory - max(GIB, memory // 10) - state - TRANSFERS * slot_size)


def _part(size: int, whole: int) -> str:
    if size >= whole or not size:
        return "all" if size else "none"
    return f"{100 * size // whole}%" if 100 * size >= whole else "under 1%"


class MemoryPlan:
    """Grows when a request needs more, and the daemon's cache makes way."""

    def __init__(
        self,
        store: StoreClient,
        needs: memory_needs.MemoryNeeds,
        device: int | None,
        observer: Observer,
        keep: DeviceCache | None = None,
    ) -> None:
        """`device` is Metal's working set, and `keep` is for a GPU with memory of its own."""
        if keep is None and store.settings.gpu_memory is not None:
            observer.warn("The gpu_memory setting has no effect, since CUDA is not in use.")
        self._keep = keep
        self._store = store
        self.footprint = needs.footprint
        self._resident, self._scratch = needs.resident, needs.scratch
        self._device = device
        self._observer = observer
        catalog = store.catalog
        kinds = Kind.MATRIX, Kind.EXPERT
        self._wholes = [int(catalog.sizes @ (store.owned & catalog.is_of(k))) for k in kinds]
        self._programs = memory_needs.programs_size()
        self._growth = self._most_announced = self._window = 0
        self._least = self._working = needs.working
        self.plan = self._declare(self._working, self._resident + self._working)
        self._announced = self.plan.cache

    @property
    def size(self) -> int:
        """Everything but the cache."""
        return self._programs + self._state(self._working)

    def describe(self) -> str:
        plan, free = self.plan, format_size(self.plan.available)
        if plan.setting is None:
            why = f"from {free} free"
        elif plan.budget < plan.setting:
            why = f"--memory {format_size(plan.setting)}, but only {free} is free"
        else:
            why = f"the daemon's --memory {format_size(plan.setting)}"
        spine, experts = map(_part, (plan.pinned, plan.experts), self._wholes)
        return (
            f"{format_size(plan.cache)} of cache ({why}) holds {spine} of the spine and "
            f"{experts} of the experts; the client takes up to {format_size(self.size)}"
            + (self._describe_gpu(self._keep) if self._keep else "")
        )

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Makes room for more weights, which the block loads and the client then keeps."""
        self._resident += size
        try:
            self.plan = self._declare(self._working, size + self._working)
            yield
        except BaseException:
            self._resident -= size
            raise
        finally:
            self.plan = self._declare(self._working, self._working)
        self._announced = self.plan.cache
        self._observer.inform(f"Memory: {self.describe()}.")

    def keep(self, size: int) -> None:
        """So much of the requests' memory has become weights, which the client keeps."""
        self._resident += size
        self._working = max(self._least, self._working - size)

    def settle(self, positions: int = 0, beside: Claim = ALONE) -> None:
        """After loading or a prompt: what is allocated now shows in the machine's free memory,
        and a chunk's room goes back to the cache."""
        footprint, later = self.footprint, positions + memory_needs.FIRST_POSITIONS
        working = max(self._least, footprint.working(later, 1) + beside.size)
        working = min(working, self._working)
        window, self._window = self._window, self._window * beside.is_long
        if not positions or working < self._working or window != self._window:
            in_use = footprint.working(positions, 0) + beside.in_use if positions else 0
            self.plan, self._working = self._declare(working, max(0, working - in_use)), working
        if self.plan.cache > self._announced * (1 + QUIET_CHANGE):
            self._announced = self.plan.cache
            self._observer.inform(f"Memory: {self.describe()}.")

    def shed(self) -> None:
        """For a pool's worker, which keeps neither resident tensors nor any sequence's state."""
        self.footprint, self._resident = Footprint(state=0, per_position=0, per_row=1), 0
        self._least = self._working = memory_needs.LEAST_WORKING
        self.settle()

    def chunk_rows(self, prompt: int, positions: int, most_rows: int, beside: Claim = ALONE) -> int:
        """Makes room for a prompt and `positions` of context, or raises before any work is done."""
        rows = self._chunk(min(prompt, most_rows), positions, beside)
        return self._grant(PromptPlan(rows), prompt, positions, beside).chunk

    def for_prompt(
        self,
        prompt: int,
        rows: int,
        positions: int,
        most_rows: int,
        beside: Claim,
        *,
        taps: int,
        has_halves: bool,
        has_files: bool,
        is_begun: bool,
    ) -> PromptPlan:
        """As `chunk_rows`, for its last `rows`, which go whole where chunks would repeat reads.

        Only a network that `has_halves` can take them whole. Rows that have `is_begun` together
        must go on so.
        """
        plan = PromptPlan(self._chunk(min(rows, most_rows), positions, beside))
        is_cached = self.plan.pinned + self.plan.experts >= sum(self._wholes)
        # Prompts that go whole each read the model, while their chunks share their reads.
        would_repeat = rows > plan.chunk * (1 + beside.chunked) and not is_cached
        if has_halves and (is_begun or would_repeat):
            space = self._space(beside, has_files)
            whole = whole_within(self.footprint, rows, plan.chunk, positions, taps, space, is_begun)
            plan = whole if whole.rows > plan.chunk or whole.rows == rows else plan
        return self._grant(plan, prompt, positions, beside)

    def extend(self, positions: int, beside: Claim = ALONE) -> None:
        """Makes room for an answer that goes on."""
        footprint = self.footprint
        if footprint.working(positions, 1) + beside.size > self._working:
            later = positions + max(memory_needs.FIRST_POSITIONS, positions // 4)
            in_use = footprint.working(positions, 0) + beside.in_use
            working = footprint.working(later, 1) + beside.size
            self._grow(working, f"{later:,} tokens of context", in_use)

    def could_hold(self, positions: int, freed: int) -> bool:
        """By the latest reading, if others gave up `freed` bytes. In doubt it says yes."""
        need = self.footprint.working(positions, 1)
        gpus = self._device, self._keep.memory if self._keep else None
        fits_gpu = all(size is None or self._state(need) <= size for size in gpus)
        return fits_gpu and need <= self.plan.available + freed

    def _chunk(self, rows: int, positions: int, beside: Claim) -> int:
        granted = self._working - beside.size
        if self.footprint.working(positions, rows) <= granted:
            return rows
        return chunk_within(self.footprint, rows, positions, self._free(beside), granted)

    def _free(self, beside: Claim) -> int:
        plan = self.plan = self._declare(self._working, self._growth)  # For a fresh reading.
        free = plan.available - plan.headroom + beside.in_use - beside.size
        if self._device is not None:
            free = min(free, self._device - self._state(beside.size))
        if self._keep:
            free = min(free, self._keep.memory - self._state(beside.size))
        return free

    def _space(self, beside: Claim, has_files: bool) -> PromptRoom:
        store = self._store
        layers = np.array(store.catalog.layers)[store.catalog.of_kind(Kind.MATRIX)]
        units = int(np.bincount(layers[layers >= 0]).max())
        disk = 0
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(store.settings.home.root).free * has_files
        # A pool's other hosts hold nothing for the first.
        spine = units * store.model.slot_size if store.host_share.hosts == 1 else None
        return PromptRoom(
            self._free(beside),
            max(0, disk - beside.disk) // DISK_SHARE,
            store.settings.prompt_memory,
            spine,
        )

    def _grant(self, plan: PromptPlan, prompt: int, positions: int, beside: Claim) -> PromptPlan:
        working = self.footprint.working(positions, plan.chunk) + plan.size + beside.size
        self._grow(working, f"a prompt of {prompt:,} tokens", beside.in_use)
        if plan.rows and not self._window:
            self._window = max(map(len, self._store.catalog.expert_ranges.values()))
            self.plan = self._declare(self._working, self._growth)
        return plan

    def _describe_gpu(self, keep: DeviceCache) -> str:
        setting, (spine, experts) = (
            self._store.settings.gpu_memory,
            map(_part, keep.rooms, keep.totals),
        )
        why = f"from {format_size(keep.memory)} free"
        if setting is not None:
            why = f"gpu_memory {format_size(setting)}, {why}"
        return (
            f"; {format_size(sum(keep.rooms))} on the GPU ({why}) holds {spine} of the spine and "
            f"{experts} of the experts"
        )

    def _grow(self, working: int, what: str, in_use: int) -> None:
        if working <= self._working:
            return
        try:
            self.plan = self._declare(working, working - in_use)
        except BudgetError as error:
            raise BudgetError(f"There is no room for {what}. {error}") from error
        self._working = working
        # Many requests come and go, and only a new height is news.
        if working > self._most_announced * (1 + QUIET_CHANGE):
            self._most_announced = working
            self._observer.inform(
                f"Memory: {format_size(self.size)} for the client to hold {what}, "
                f"and {format_size(self.plan.cache)} for the cache."
            )

    def _state(self, working: int) -> int:
        return self._scratch + self._resident + working

    def _declare(self, working: int, growth: int) -> Plan:
        store, keep, state = self._store, self._keep, self._state(working)
        if keep and state > keep.memory:
            raise BudgetError(
                f"The GPU has {format_size(keep.memory)} free, and {format_size(state)} is needed: "
                "close what else uses it, or use --backend native."
            )
        plan = store.reserve(
            SLOTS_PER_STEP, state, self._scratch + growth, self._device, window=self._window
        )
        if keep:
            room = gpu_room(keep.memory, state, store.model.slot_size)
            setting = store.settings.gpu_memory
            keep.resize(room if setting is None else min(room, setting))
        self._growth = growth
        return plan
