"""The automatic budget against a model of xnu's rule for whose pages to take. A simulation."""

import itertools
from dataclasses import dataclass

import pytest

from deltafin.daemon.cache.budget import Budget
from deltafin.tiers.sizes import GIB, MIB
from deltafin.tiers.system.machine import FILE_CACHE_SHARE, MemoryReading

HOUR = 3600


@dataclass
class Mac:
    """When no memory is free, programs' pages are compressed while the file cache is small."""

    total: int
    others: int
    files: int
    insists: float = 10 / 27
    """On this share of pageable memory for files."""
    is_wired: bool = False
    cache: int = 0
    compressed: int = 0
    """What the compressor takes. It halves a page."""

    @property
    def free(self):
        return self.total - self.others - self.files - self.cache - self.compressed

    @property
    def pageable(self):
        return self.total - self.compressed - self.cache * self.is_wired

    def settle(self):
        while (lack := min(-self.free, 256 * MIB)) > 0:
            if self.files >= self.insists * self.pageable or self.others < 2 * lack:
                self.files -= lack
            else:
                self.others, self.compressed = self.others - 2 * lack, self.compressed + lack
        # Programs use their pages again, and get them back where there is room.
        back = min(self.free, self.compressed, 32 * MIB)
        self.others, self.compressed = self.others + 2 * back, self.compressed - back

    def reading(self, tells_floor):
        floor = min(self.files, int(FILE_CACHE_SHARE * self.pageable)) if tells_floor else None
        return MemoryReading(self.total, self.free + self.files, self.compressed, floor)


def sizes_of(mac, tells_floor=True, forgets=False, event=lambda second: None):
    """The budget at each second of two hours, while the cache fills it at 1 GiB a second."""
    budget, sizes = Budget(None, mac.reading(tells_floor)), []
    for second in range(2 * HOUR):
        event(second)
        mac.cache = min(budget.size, mac.cache + GIB)
        mac.settle()
        if forgets:
            budget.start_afresh()
        budget.follow(mac.reading(tells_floor), mac.cache, growth=0, now=second)
        sizes.append(budget.size)
    return sizes


def shrinks(sizes):
    return sum(after < before for before, after in itertools.pairwise(sizes))


def a_mac(gibibytes, files, **more):
    total = gibibytes * GIB
    return Mac(total, others=total // 5, files=int(files * total), **more)


@pytest.mark.parametrize("is_wired", [False, True])
@pytest.mark.parametrize("files", [0.05, 0.3, 0.7])
@pytest.mark.parametrize("gibibytes", [16, 64, 128])
def test_it_never_provokes_the_compressor(gibibytes, files, is_wired):
    mac = a_mac(gibibytes, files, is_wired=is_wired)
    peak = []
    sizes = sizes_of(mac, event=lambda _: peak.append(mac.compressed))
    assert not shrinks(sizes) and not any(peak) and sizes[600] == sizes[-1]
    assert sizes[-1] > mac.total * (0.5 if is_wired else 0.35)


@pytest.mark.parametrize("is_wired", [False, True])
@pytest.mark.parametrize(("insists", "reads"), [(0.6, 0), (10 / 27, 20 * MIB), (0.6, 20 * MIB)])
def test_it_settles_on_a_stricter_system_and_beside_a_program_that_reads_files(
    insists, reads, is_wired
):
    mac = a_mac(64, 0.3 if reads else 0.7, insists=insists, is_wired=is_wired)

    def read(second):
        mac.files += reads

    sizes = sizes_of(mac, event=read)
    assert len(set(sizes[HOUR:])) == 1 and sizes[-1] > 8 * GIB


def test_without_the_reserve_and_the_memory_of_alarms_it_would_never_settle():
    assert shrinks(sizes_of(a_mac(64, 0.7), tells_floor=False, forgets=True)[HOUR:]) > 50


def test_a_few_alarms_are_enough_where_the_reserve_was_too_small():
    assert shrinks(sizes_of(a_mac(64, 0.7, insists=0.6))) <= 4
    assert shrinks(sizes_of(a_mac(64, 0.7, insists=0.6), forgets=True)) > 20


def test_it_makes_way_for_another_program_and_returns_when_that_ends():
    mac = a_mac(64, 0.7)

    def visit(second):
        mac.others += GIB * (600 <= second < 612) - GIB * (HOUR <= second < HOUR + 12)

    sizes = sizes_of(mac, event=visit)
    assert sizes[HOUR - 1] < sizes[599] - 8 * GIB
    assert len(set(sizes[900:HOUR])) == len(set(sizes[HOUR + 600 :])) == 1
    assert sizes[-1] > 0.8 * sizes[599]


def test_a_size_that_the_user_chose_may_take_the_file_cache():
    reading = a_mac(64, 0.7).reading(tells_floor=True)
    assert Budget(None, reading).size < 30 * GIB
    assert Budget(40 * GIB, reading).size == 40 * GIB


@pytest.mark.parametrize("setting", [None, 20 * GIB])
@pytest.mark.parametrize("used", [0, 2 * GIB])
def test_a_stray_alarm_does_not_cost_the_part_of_the_cache_that_is_empty(used, setting):
    mac = a_mac(64, 0.7, cache=used)
    budget = Budget(setting, mac.reading(True))
    budget.plan(mac.reading(True), used, growth=0, limit=None)
    before = budget.size
    mac.others, mac.compressed = mac.others - 300 * MIB, 300 * MIB
    for second in range(60):
        budget.follow(mac.reading(True), used, growth=0, now=second)
    assert budget.size >= before - 300 * MIB
