"""Which drive holds a unit, and which copy is read."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deltafin.tiers.drives.placement import Site, place
from deltafin.tiers.drives.throughput import balance, schedule
from deltafin.tiers.system.direct_io import ALIGNMENT

SPINE, EXPERTS, SIZE = 40, 400, 10
ALL = np.ones(SPINE + EXPERTS, bool)
FOUR = [(speed, 20_000) for speed in (7e9, 5e9, 3e9, 1e9)]
COLD = np.zeros(EXPERTS, np.float32)


def sites(drives, held=None):
    held = held or [~ALL] * len(drives)
    return [Site(*d, np.full(len(ALL), SIZE), mask) for d, mask in zip(drives, held, strict=True)]


@settings(max_examples=150)
@example([(1e8, 815), (1e8, 4710), (1e8, 4690), (7e9, 258)])
@example([(1e8, 25), (1e8, 1325), (1e8, 1556), (1e8, 3630)])
@given(st.lists(st.tuples(st.floats(1e8, 7e9), st.integers(0, 6000)), min_size=1, max_size=4))
def test_all_that_fits_is_placed_within_each_room_and_then_stays(drives):
    masks = place(ALL, COLD, sites(drives))
    assert all(mask.sum() * SIZE <= room for mask, (_, room) in zip(masks, drives, strict=True))
    assert np.any(masks, axis=0).sum() == min(len(ALL), sum(room // SIZE for _, room in drives))
    again = place(ALL, COLD, sites(drives, masks))
    assert np.array_equal(np.array(again)[:, SPINE:], np.array(masks)[:, SPINE:])


def test_each_layer_is_spread_by_speed_and_the_spine_and_the_hottest_have_replicas():
    heat = COLD.copy()
    heat[[7, 300]] = 1
    slow, fast = place(ALL, heat, sites([(1e9, 1840), (3e9, 3440)]))
    doubled = set(np.flatnonzero(slow & fast).tolist())
    assert doubled > {*range(SPINE), SPINE + 7, SPINE + 300}
    assert len(doubled) == SPINE + 4
    assert all(8 <= layer.sum() <= 13 for layer in slow[SPINE:].reshape(10, 40))


def test_with_room_every_expert_has_two_copies_and_every_two_drives_share_some():
    masks = np.array(place(ALL, COLD, sites(FOUR)))[:, SPINE:]
    assert set(masks.sum(axis=0)) == {2}
    assert (masks.astype(int) @ masks.T).min() > 0


def test_a_new_drive_gets_its_share_of_two_full_mirrors():
    masks = np.array(place(ALL, COLD, sites([(1e9, 9000)] * 3, [ALL, ALL, ~ALL])))[:, SPINE:]
    assert set(masks.sum(axis=0)) == {2}
    assert masks.mean(axis=1).min() > 0.5


def test_replicas_follow_the_heat():
    drives, heat = [(1e9, 2900), (1e9, 2900)], np.arange(EXPERTS, dtype=np.float32)
    before = place(ALL, heat, sites(drives))
    after = place(ALL, heat[::-1], sites(drives, before))
    anew = place(ALL, heat[::-1], sites(drives))
    old, new, fresh = (np.flatnonzero(np.all(m, axis=0)[SPINE:]) for m in (before, after, anew))
    assert old.min() > 3 * EXPERTS / 4
    assert 20 < (new < EXPERTS / 4).sum() == len(fresh) > len(new) / 2


def test_a_layers_reads_end_together():
    masks, rng = np.array(place(ALL, COLD, sites(FOUR)))[:, SPINE:], np.random.default_rng(0)
    speeds, seconds = np.array([speed for speed, _ in FOUR]), 0.0
    for _ in range(100):
        copies = [np.flatnonzero(masks[:, n]).tolist() for n in rng.choice(EXPERTS, 16, False)]
        chosen = balance([(SIZE, each) for each in copies], [(speed, 0) for speed in speeds])
        assert all(drive in each for drive, each in zip(chosen, copies, strict=True))
        seconds += (SIZE * np.bincount(chosen, minlength=4) / speeds).max()
    assert 100 * 16 * SIZE / speeds.sum() > 0.95 * seconds


def test_a_drives_queue_counts_when_reads_are_balanced():
    assert sorted(balance([(10, [0, 1])] * 4, [(1e9, 20), (1e9, 0)])) == [0, 1, 1, 1]


def test_experts_that_fit_are_placed_though_the_last_layers_are_larger():
    sizes = np.where(np.arange(len(ALL)) < len(ALL) - 40, SIZE, 11 * SIZE)
    (mask,) = place(ALL, COLD, [Site(1e9, int(sizes.sum()), sizes, ~ALL)])
    assert mask.all()


def test_replicas_leave_room_for_the_experts_that_are_still_to_come():
    spine = np.arange(len(ALL)) < SPINE
    drives = sites([(2e9, 2400), (1e9, 2000)])
    assert [int(mask.sum()) for mask in place(spine, COLD, drives)] == [SPINE, SPINE]
    assert [int(mask.sum()) for mask in place(spine, COLD, drives, spare=EXPERTS)] == [SPINE, 0]


@given(
    st.integers(1, 40_000_000),
    st.lists(st.tuples(st.floats(1e7, 7e9), st.integers(0, 10**8)), min_size=1, max_size=4),
)
def test_the_parts_of_a_read_tile_it_and_finish_no_later_than_the_best_single_copy(size, copies):
    parts = schedule(size, copies)
    ends = [offset + length for _, offset, length in parts]
    assert [offset for _, offset, _ in parts] == [0, *ends[:-1]] and ends[-1] == size
    assert all(offset % ALIGNMENT == 0 and length > 0 for _, offset, length in parts)
    finish = max((copies[copy][1] + length) / copies[copy][0] for copy, _, length in parts)
    assert finish <= min((queued + size) / speed for speed, queued in copies)


def test_a_busy_fast_drive_loses_to_an_idle_slow_one_and_idle_ones_share_by_speed():
    assert schedule(100_000, [(7e9, 10**8), (1e9, 0)]) == [(1, 0, 100_000)]
    assert schedule(16 << 20, [(3e9, 0), (1e9, 0)]) == [(0, 0, 12 << 20), (1, 12 << 20, 4 << 20)]


def test_a_far_slower_drive_gets_only_the_replicas_that_it_could_serve():
    fast, slow = place(ALL, COLD, sites([(6e9, 9000), (1e8, 9000)]))
    assert fast.all()
    assert 0 < slow[SPINE:].mean() < 0.07
