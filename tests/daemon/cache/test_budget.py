from hypothesis import given
from hypothesis import strategies as st

from deltafin.daemon.cache.budget import CALM_S, Budget, Need, divide, headroom
from deltafin.tiers.system.machine import MemoryReading

GB = 10**9
TOTAL = 64 * GB
HEADROOM = headroom(TOTAL)


def free(size, compressed=0):
    return MemoryReading(TOTAL, size, compressed)


@st.composite
def needs(draw):
    least = draw(st.integers(0, 200))
    return Need(least, least + draw(st.integers(0, 5000)), least > 0)


@given(st.integers(0, 9000), st.lists(needs(), max_size=5))
def test_the_models_get_their_reserves_and_stay_within_the_budget(budget, needs):
    quotas = divide(budget, needs)
    assert all(need.least <= quota <= need.most for need, quota in zip(needs, quotas, strict=True))
    assert sum(quotas) <= max(budget, sum(need.least for need in needs))


def test_a_model_in_use_takes_memory_from_one_that_is_not():
    idle, small, large = Need(0, 900, False), Need(20, 200, True), Need(20, 5000, True)
    assert divide(1000, [idle, small]) == [800, 200]
    assert divide(1000, [idle, small, large]) == [0, 200, 800]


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
