"""The lease and eviction rules, driven at random against a model of the slots' contents."""

import random

import pytest

from deltafin.daemon.cache.budget import margins_for
from deltafin.daemon.cache.lease_table import LeaseTable
from deltafin.daemon.cache.records import Holder, Slot
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.names.origin import Hub

SPINE, LAYERS, EXPERTS = 12, 4, 8
KINDS = [Kind.MATRIX] * SPINE + [Kind.EXPERT] * (LAYERS * EXPERTS)
LAYER_OF = [0] * SPINE + [layer for layer in range(LAYERS) for _ in range(EXPERTS)]


class World:
    """Slots and reads without I/O. It fails if a slot is written while a client may read it."""

    def __init__(self, slots, clients=1, pinned=(), oversize=()):
        self.slots, self.made, self.reads_done = slots, [], 0
        self.table = LeaseTable(KINDS, LAYER_OF, self)
        self.reads, self.begun, self.contents, self.held = [], set(), {}, []
        self.holders = [Holder(reserve=2) for _ in range(clients)]
        self.views = {holder: {} for holder in self.holders}
        self.table.holders += self.holders
        self.table.resize(slots, margins_for(slots, self.table.reserved))
        self.table.oversize = oversize
        self.fitted = dict.fromkeys([*pinned, *oversize])
        self.segments = iter(range(10**6))

    def grow(self):
        if len(self.made) == self.slots:
            return []
        self.made.append(Slot(next(self.segments), 0, 1))
        return self.made[-1:]

    def fit(self, unit):
        if unit in self.fitted and not self.fitted[unit]:
            self.fitted[unit] = Slot(next(self.segments), 0, 1, is_fitted=True)
        return self.fitted.get(unit)

    def unfit(self, unit):
        slot, self.fitted[unit] = self.fitted[unit], None
        return slot

    def read(self, entry, holder, urgency=None):
        if entry not in self.reads:
            assert all(entry.slot not in views.values() for views in self.views.values())
            assert all(entry.slot != other.slot for other in self.reads)
            assert entry.slot not in self.held
            assert entry.slot.is_fitted or entry.unit not in self.table.oversize
            self.contents[entry.slot] = None
            self.reads.append(entry)

    guess = read

    def count(self, entry, tier):
        pass

    def hang(self, entry):
        """The lease table is told of one slot fewer, and the world can make another."""
        self.reads.remove(entry)
        self.held.append(entry.slot)
        self.table.hung(entry)
        if entry.slot in self.made:
            self.made.remove(entry.slot)
        elif entry.slot == self.fitted.get(entry.unit):
            self.unfit(entry.unit)

    def come_back(self, slot):
        self.held.remove(slot)
        if len(self.made) == self.slots:
            self.table.retire(slot.segment)
        elif self.table.slots.hung[slot]:
            self.made.append(slot)
        self.table.slots.returned(slot)

    def cancel(self, entry):
        if entry not in self.begun:
            self.reads.remove(entry)
        return entry not in self.begun

    def finish(self, entry, fails=False):
        self.reads.remove(entry)
        self.reads_done += 1
        if fails:
            self.table.failed(entry, "It failed.")
        else:
            self.contents[entry.slot] = entry.unit
            self.table.loaded(entry, [0], "drive", False)

    def listen(self, holder):
        for unit, grant in holder.grants.items():
            self.views[holder][unit] = next(s for s in self.contents if s.segment == grant.segment)
        granted = dict(holder.grants)
        holder.grants.clear()
        assert all(self.contents[slot] == unit for unit, slot in self.views[holder].items())
        return granted

    def release(self, holder, units):
        for unit in units:
            self.views[holder].pop(unit, None)
        self.table.release(holder, units)

    def use(self, holder, units):
        """As a client does, to the end. It fails if the client would wait for ever."""
        self.table.used(units)
        waiting = set(units) - set(self.views[holder])
        self.table.want(holder, [unit for unit in units if unit in waiting], 1, Urgency.NOW)
        while waiting:
            self.table.serve()
            for entry in list(self.reads):
                self.finish(entry)
            granted, recalled = self.listen(holder), list(holder.recalls)
            assert granted or recalled, "A client starves."
            waiting -= set(granted)
            self.release(holder, [u for u, grant in granted.items() if not grant.keep] + recalled)


def _step(world, rng):
    table, holder = world.table, rng.choice(world.holders)
    units = rng.sample(range(len(KINDS)), rng.randint(1, 10))
    match rng.randrange(15):
        case 0 | 1:
            table.want(holder, units, 1, rng.choice(list(Urgency)))
        case 2:
            table.hurry(holder, units)
        case 3:
            world.release(holder, units + list(holder.recalls))
        case 4 | 5 if world.reads:
            world.finish(rng.choice(world.reads), fails=rng.random() < 0.1)
        case 6 if world.reads:
            world.begun.add(rng.choice(world.reads))
        case 7:
            world.listen(holder)
        case 8 if world.made and rng.random() < 0.2:
            table.retire(world.made.pop(rng.randrange(len(world.made))).segment)
        case 9:
            holder.awaited.clear()
            for unit in (unit for unit in units if unit >= SPINE):
                if rng.random() < 0.8:
                    table.guess(holder, unit)
                elif unit not in table.entries:
                    before = set(table.entries)
                    table.refill(holder, unit)
                    assert before <= set(table.entries), "A refill evicts nothing."
        case 10 if world.reads and rng.random() < 0.3:
            world.hang(rng.choice(world.reads))
        case 11 if world.held and rng.random() < 0.2:
            world.come_back(rng.choice(world.held))
        case 12 if units[0] in world.fitted and (slot := world.unfit(units[0])):
            table.retire(slot.segment)
        case 13 if world.reads and rng.random() < 0.3:
            world.reads.remove(entry := rng.choice(world.reads))
            table.outgrown(entry)
        case 14 if units[0] < SPINE and rng.random() < 0.2:
            world.fitted.setdefault(units[0])
    table.serve()


@pytest.mark.parametrize("seed", range(60))
def test_no_leased_slot_is_reused_and_stopped_clients_starve_nobody(seed):
    rng = random.Random(seed)
    pinned, oversize = rng.sample(range(SPINE), seed % 7), rng.sample(range(len(KINDS)), seed % 3)
    world = World(rng.choice([6, 7, 10, 20, 40, 120]), 3, pinned, oversize)
    for _ in range(600):
        _step(world, rng)
        assert world.table.counts.extra <= world.table.quotas.extra
    # The other two now answer nothing, whatever they hold or want.
    active, *stopped = world.holders
    world.release(active, range(len(KINDS)))
    for entry in list(world.reads):
        world.finish(entry)
    world.use(active, list(range(len(KINDS))))
    for slot in list(world.held):
        world.come_back(slot)

    for holder in (active, *stopped):
        world.listen(holder)
        world.views[holder].clear()
        world.table.leave(holder)
    assert vars(world.table.counts) == {"extra": 0, "kept": 0, "settled": 0}
    assert sum(world.table.slots.occupied.values()) == len(world.table.entries)


def test_clients_that_want_the_same_unit_share_one_read():
    world = World(slots=20, clients=2)
    for holder in world.holders:
        world.table.want(holder, [SPINE], 1, Urgency.NOW)
    world.table.serve()
    (entry,) = world.reads
    world.finish(entry)
    assert [world.listen(holder)[SPINE].tier for holder in world.holders] == ["drive", "drive"]


def test_guesses_that_never_end_leave_the_reserve_alone():
    world = World(slots=20)
    (holder,) = world.holders
    for unit in range(SPINE + 2, len(KINDS)):
        holder.awaited.clear()
        world.table.guess(holder, unit)
    assert len(world.reads) == world.table.quotas.extra
    world.table.want(holder, [SPINE, SPINE + 1], 1, Urgency.NOW)
    world.table.serve()
    assert list(holder.leases) == [SPINE, SPINE + 1]


@pytest.mark.parametrize("is_early", [True, False])
def test_a_guess_that_is_wanted_is_read_once_and_counts_where_it_was_read(is_early):
    world = World(slots=40)
    (holder,) = world.holders
    world.table.guess(holder, SPINE)
    if is_early:
        world.finish(*world.reads)
    for tier in ("drive", "memory"):
        world.table.want(holder, [SPINE], 1, Urgency.NOW)
        world.table.serve()
        for entry in list(world.reads):
            world.finish(entry)
        assert world.listen(holder)[SPINE].tier == tier
        world.release(holder, [SPINE])
    assert world.reads_done == 1


@pytest.mark.parametrize("fault", ["hung read", "failed guess"])
def test_a_client_does_not_hear_of_a(fault):
    world = World(slots=40)
    (holder,) = world.holders
    if fault == "failed guess":
        world.table.guess(holder, SPINE)
    world.table.want(holder, [SPINE], 7, Urgency.NOW)
    world.table.serve()
    world.hang(*world.reads) if fault == "hung read" else world.finish(*world.reads, fails=True)
    world.table.serve()
    world.finish(*world.reads)
    assert (world.listen(holder)[SPINE].ticket, holder.failures) == (7, {})


def test_a_guess_stays_while_it_is_awaited_and_is_the_first_to_go_after():
    world = World(slots=20)
    (holder,) = world.holders
    world.table.guess(holder, SPINE)
    for unit in range(SPINE + 1, len(KINDS)):
        world.use(holder, [unit])
    assert SPINE in world.table.entries
    holder.awaited.clear()
    world.use(holder, [next(u for u in range(SPINE, len(KINDS)) if u not in world.table.entries)])
    assert SPINE not in world.table.entries


def test_a_read_that_fails_through_one_hub_is_tried_through_the_next():
    world = World(slots=20, clients=3)
    first, alike, other = world.holders
    other.hub = Hub("https://mirror.example")
    for holder in (first, alike, other):
        world.table.want(holder, [SPINE], 1, Urgency.NOW)
        world.table.serve()
    world.finish(*world.reads, fails=True)
    assert [list(holder.failures) for holder in (first, alike, other)] == [[SPINE], [SPINE], []]
    world.table.serve()
    world.finish(*world.reads)
    assert list(world.listen(other)) == [SPINE]


def test_a_client_that_lost_a_grant_is_told_again():
    world = World(slots=20)
    (holder,) = world.holders
    for ticket in (1, 2):
        world.table.want(holder, [SPINE], ticket, Urgency.NOW)
        world.table.serve()
        for entry in list(world.reads):
            world.finish(entry)
        assert world.listen(holder)[SPINE].ticket == ticket
    assert world.reads_done == 1


def test_experts_hit_in_a_cache_smaller_than_one_tokens_worth():
    world = World(slots=12, pinned=range(SPINE))
    for token in range(20):
        before = world.reads_done
        for unit in range(SPINE):
            world.use(world.holders[0], [unit])
        for layer in range(LAYERS):
            world.use(world.holders[0], [SPINE + layer * EXPERTS + n for n in range(4)])
        assert token == 0 or world.reads_done - before < LAYERS * 4


def test_a_streamed_unit_that_becomes_pinned_is_read_once_more_and_then_kept():
    world = World(slots=20)
    (holder,) = world.holders
    for reads in (1, 2, 2):
        world.use(holder, [0])
        assert (world.reads_done, 0 in holder.leases) == (reads, reads == 2)
        world.fitted.setdefault(0)
