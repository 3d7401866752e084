from hypothesis import given
from hypothesis import strategies as st

from deltafin.daemon.cache.budget import CALM_S, SLACK, Budget, Need, divide, headroom, quotas_for
from deltafin.tiers.system.machine import MemoryReading

GB = 10**9
TOTAL = 64 * GB
HEADROOM = headroom(TOTAL)


def free(size, compressed=0):
    return MemoryReading(TOTAL, size, compressed)


@given(st.integers(0, 9000), st.integers(0, 20), st.integers(1, 7000))
def test_terms_never_promise_more_slots_than_there_are(slots, reserved, spine):
    quotas, room = quotas_for(slots, reserved, spine), max(0, slots - reserved)
    assert quotas.extra <= room
    assert quotas.kept + quotas.window <= quotas.extra
    streaming = quotas.ahead if quotas.pinned < spine else 0
    assert quotas.pinned + quotas.window + streaming <= room


@given(st.integers(1, 7000), st.integers(0, 7000), st.integers(1, 20))
def test_a_model_that_fits_is_pinned_and_kept_whole(spine, others, reserved):
    quotas = quotas_for(spine + others + reserved + SLACK, reserved, spine)
    assert quotas.pinned == spine
    assert quotas.kept >= spine + others


@st.composite
def needs(draw):
    least = draw(st.integers(0, 4))
    return Need(draw(st.integers(1, 50)), least, least + draw(st.integers(0, 99)), least > 0)


@given(st.integers(0, 9000), st.lists(needs(), max_size=5))
def test_the_models_get_their_reserves_and_stay_within_the_budget(budget, needs):
    shares = list(zip(needs, divide(budget, needs), strict=True))
    assert all(need.least <= slots <= need.most for need, slots in shares)
    least = sum(need.least * need.slot_size for need in needs)
    assert sum(slots * need.slot_size for need, slots in shares) <= max(budget, least)


def test_a_model_in_use_takes_memory_from_one_that_is_not():
    idle, small, large = Need(10, 0, 90, False), Need(10, 2, 20, True), Need(10, 2, 500, True)
    assert divide(1000, [idle, small]) == [80, 20]
    assert divide(1000, [idle, small, large]) == [0, 20, 80]


def test_the_budget_leaves_room_for_the_system_the_client_and_the_gpu():
    budget = Budget(None, free(50 * GB))
    budget.plan(free(50 * GB), used=0, growth=4 * GB, limit=None)
    assert budget.size == 46 * GB - HEADROOM
    budget.plan(free(50 * GB), used=0, growth=4 * GB, limit=30 * GB)
    assert budget.size == 30 * GB
    assert Budget(8 * GB, free(50 * GB)).size == 8 * GB
    assert Budget(80 * GB, free(50 * GB)).size == 50 * GB - HEADROOM


def test_the_budget_shrinks_under_pressure_and_later_returns_but_not_past_the_plan():
    budget = Budget(20 * GB, free(50 * GB))
    budget.follow(free(HEADROOM - GB), used=20 * GB, growth=0, now=0)
    assert budget.size == 20 * GB
    budget.follow(free(GB), used=20 * GB, growth=0, now=1)
    shrunk = 21 * GB - HEADROOM
    assert budget.size == shrunk
    budget.follow(free(40 * GB), used=shrunk, growth=0, now=2)
    assert budget.size == shrunk
    budget.follow(free(40 * GB), used=shrunk, growth=0, now=2 + CALM_S)
    assert budget.size == 20 * GB


def test_the_budget_shrinks_when_the_compressor_grows_though_memory_looks_free():
    budget = Budget(20 * GB, free(50 * GB, compressed=GB))
    budget.follow(free(30 * GB, compressed=3 * GB), used=20 * GB, growth=0, now=0)
    assert budget.size == 18 * GB
    budget.follow(free(30 * GB, compressed=3 * GB), used=18 * GB, growth=0, now=1)
    assert budget.size == 18 * GB
