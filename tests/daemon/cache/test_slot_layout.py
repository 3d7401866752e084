"""How a model's memory is divided into fitted and common slots, on catalogs of real shapes."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from deltafin.daemon.cache.budget import quotas_for
from deltafin.daemon.cache.rooms import Rooms
from deltafin.daemon.cache.slot_layout import SlotLayout
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.cutting import Tables, fill_units
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.sizes import GIB, MIB

RESERVED = 2


def catalog_of(layers, spine_rows, experts, expert_rows, expert_dtype):
    tables, columns = Tables(), 4096
    expert = Stored("w", expert_dtype, (expert_rows, columns), 0, 0, 2 * expert_rows * columns)
    for layer in range(layers):
        matrix = Stored(f"m{layer}", "BF16", (spine_rows, columns), 0, 0, 2 * spine_rows * columns)
        tables.add_all(Kind.MATRIX, layer, fill_units([matrix], expert.length))
    for layer in range(layers):
        tables.add_all(Kind.EXPERT, layer, [[(expert, 0, expert_rows)]] * experts)
    return tables.catalog(["file"])


K3 = catalog_of(20, 68 * 2142, 50, 2142, "F16")  # Its experts do not pack.
MIXTRAL = catalog_of(32, 10240, 8, 43008, "BF16")
GRANITE = catalog_of(24, 768, 32, 384, "BF16")


def layout_of(catalog, packs=True, plain=()):
    packing, stored = Packing(catalog), np.ones(len(catalog), bool)
    stored[list(plain)] = False
    model = SimpleNamespace(
        catalog=catalog,
        source=SimpleNamespace(packing=packing, packed=lambda: stored),
        slot_size=payload.slot_size(catalog),
        owned=np.ones(len(catalog), bool),
        own=catalog.of_kind,
    )
    numbers = itertools.count()
    layout = SlotLayout(Rooms(model, packs), len(catalog), lambda size: next(numbers))
    layout.pins = True
    return layout


def divided(catalog, quota, **options):
    layout = layout_of(catalog, **options)
    layout.divide(quota, RESERVED)
    return layout


def fill(layout):
    for unit in list(layout.fitted.planned):
        layout.fit(unit, layout.quota - layout.size)
    while layout.grow(layout.quota - layout.size):
        pass


@pytest.mark.parametrize("quota", [2 * GIB, 16 * GIB])
def test_the_same_memory_pins_three_tenths_more_of_a_packed_spine(quota):
    plain, packed = (K3.sizes[divided(K3, quota, packs=p).pinned()].sum() for p in (False, True))
    assert 1.3 < packed / plain < 1.34


def test_a_small_matrix_unit_takes_no_more_than_it_needs():
    layout = divided(MIXTRAL, 24 * GIB, packs=False)
    assert len(layout.pinned()) == 32
    assert sum(layout.fitted.planned.values()) < 1.001 * MIXTRAL.bytes_of(Kind.MATRIX)


def test_experts_that_pack_get_narrow_slots_unless_many_are_stored_plain():
    experts, quota = GRANITE.of_kind(Kind.EXPERT), GIB
    plain = divided(GRANITE, quota, packs=False).slots
    few, many = (divided(GRANITE, quota, plain=experts[::step]) for step in (200, 2))
    assert few.slots > 1.3 * plain and few.oversize == set(experts[::200].tolist())
    assert many.slot_size == payload.slot_size(GRANITE) and not many.oversize


def test_a_plain_spine_that_is_pinned_anyway_does_not_cost_the_experts_their_narrow_slots():
    spine = GRANITE.of_kind(Kind.MATRIX)
    layout = divided(GRANITE, 2 * GRANITE.bytes_of(Kind.MATRIX), plain=spine)
    assert layout.slot_size < layout.rooms.wide and len(layout.pinned()) == len(spine)


def test_the_pinned_part_of_the_spine_is_spread_evenly():
    for quota in (2 * GIB, 7 * GIB, 17 * GIB):
        per_tenth = np.bincount(divided(K3, quota).pinned() // 136, minlength=10)
        assert 0 < per_tenth.min() >= per_tenth.max() - 3


def test_a_model_that_fits_is_pinned_and_kept_whole():
    for catalog, packs in itertools.product((K3, MIXTRAL, GRANITE), (False, True)):
        layout = layout_of(catalog, packs)
        layout.divide(layout.need(RESERVED).most, RESERVED)
        assert len(layout.pinned()) == len(catalog.of_kind(Kind.MATRIX))
        kept = quotas_for(layout.slots, RESERVED, layout.margins).kept
        assert kept >= len(catalog.of_kind(Kind.EXPERT))


def test_nothing_is_set_aside_for_a_spine_that_no_client_uses():
    layout = layout_of(K3)
    layout.pins = False
    layout.divide(16 * GIB, 1)
    assert layout.slots == 16 * GIB // layout.rooms.wide


def test_a_new_client_or_a_flicker_of_memory_costs_no_pinned_unit():
    fill(layout := divided(K3, 8 * GIB))
    before = dict(layout.fitted.slots)
    for quota, reserved in (8 * GIB, 2 * RESERVED), (8 * GIB - 40 * MIB, RESERVED), (8 * GIB, 0):
        layout.divide(quota, reserved)
        assert layout.fitted.slots == before


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_the_reserves_have_slots_and_the_quota_holds(seed):
    rng, catalog = random.Random(seed), (K3, MIXTRAL, GRANITE)[seed % 3]
    layout = layout_of(catalog, plain=rng.sample(range(len(catalog)), seed))
    for _ in range(60):
        reserved, rooms = rng.choice([0, 1, 2, 2, 4, 30]), layout.rooms
        need, layout.is_held_up = layout.need(reserved), rng.random() < 0.1
        layout.divide(need.least + int((need.most - need.least) * rng.random() ** 4), reserved)
        if reserved:
            fill(layout)
            assert sum(layout.common.values()) == layout.slots >= reserved
            assert layout.oversize <= set(layout.fitted.slots)
        assert layout.size <= layout.quota
        if slots := layout.fitted.slots:
            assert len(set(slots.values())) == len(slots)
            unit = rng.choice(list(slots))
            assert slots[unit].size >= rooms.fitted[unit]
            if slots[unit].size < rooms.plain[unit]:
                layout.fitted.abandon(unit, slots[unit])
                rooms.note_plain(unit)
