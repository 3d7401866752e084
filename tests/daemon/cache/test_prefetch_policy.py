"""The prefetch policy, on a make-believe clock."""

import random

import pytest

from deltafin.daemon.cache.prefetch_policy import Basis, Guess, Guesser, Precision, Timing, depth
from deltafin.tiers.sources.source import Tier

FALLING = [0.99, 0.97, 0.93, 0.88, 0.8, 0.7, 0.5, 0.3, 0.2]


def test_depth_grows_with_idle_time_and_with_precision():
    depths = [depth(FALLING, spare) for spare in (0, 0.2, 1, 3, 10, 1000)]
    assert depths == sorted(set(depths))
    assert (depths[0], depths[-1]) == (0, len(FALLING) - 2)
    assert depth([precision / 2 for precision in FALLING], 3) < depth(FALLING, 3)


def _wave(timing, now, reads, seconds):
    """Reads that begin together, and end after these times."""
    for read in range(reads):
        timing.begin(read, True, now)
    for read in range(reads):
        timing.end(read, now + seconds(read), has_run=True)
    return now + seconds(reads - 1)


@pytest.mark.parametrize(
    ("seconds", "width", "spare"), [(lambda read: read + 1, 1, 2), (lambda _: 1, 4, 8)]
)
def test_a_tier_that_is_bound_by_latency_has_more_room_than_its_idle_time(seconds, width, spare):
    timing, now = Timing(), 0.0
    for _ in range(300):
        now = _wave(timing, now, 4, seconds)
    before = timing.idle_s(now)
    assert timing.width == pytest.approx(width, rel=0.1)
    assert timing.reads_in(timing.idle_s(now + 2) - before) == pytest.approx(spare, rel=0.1)


def _read_per_layer(precisions, gap, tier=Tier.DRIVE, traced=list):
    """The guesses that are read at last, if each layer needs four reads of a second."""
    rng, timing, now = random.Random(0), Timing(), 0.0
    guesser = Guesser(Precision(), {tier: timing})
    guesses = [Guess(rank, Basis.LOOKAHEAD, rank, tier) for rank in range(len(precisions))]
    for _ in range(400):
        needed = {rank for rank, precision in enumerate(precisions) if rng.random() < precision}
        guesser.arrive(0, needed | {100}, now)
        chosen = guesser.choose(0, guesses, traced)
        now = _wave(timing, now, 4, lambda read: read + 1) + gap
    return [guess.unit for guess in chosen]


def test_nothing_is_guessed_on_a_drive_that_never_idles():
    assert _read_per_layer([0.9, 0.8], gap=0) == [] != _read_per_layer([0.9, 0.8], gap=1)


def test_the_ranks_that_proved_right_are_read_and_not_those_that_come_first():
    assert _read_per_layer([0.05, 1.0, 0.1, 0.8], gap=3) == [1, 3]


def test_traces_fill_the_time_that_lookahead_leaves():
    def traced():
        return [Guess(unit, Basis.TRACES, rank, Tier.DRIVE) for rank, unit in enumerate([0, 100])]

    assert _read_per_layer([0.9, 0.0], gap=1, traced=traced) == [0]
    assert _read_per_layer([0.9, 0.0], gap=9, traced=traced) == [100, 0]


def test_guesses_are_judged_only_by_the_layer_that_they_were_for():
    precision = Precision()
    guesser, guess = Guesser(precision, {}), Guess(5, Basis.LOOKAHEAD, 0, Tier.DRIVE)
    for arrived in (2, 1):
        guesser.choose(1, [guess], list)
        guesser.arrive(arrived, {5}, 0.0)
    assert vars(precision.totals[Basis.LOOKAHEAD][0]) == {"right": 1, "judged": 1}
    assert precision.of(guess._replace(tier=Tier.REMOTE)) == 0 < precision.of(guess)


def test_wrong_downloads_end_at_once_when_the_prompt_changes_and_begin_again_when_right():
    timing, now = Timing(), 0.0
    guesser = Guesser(Precision(), {Tier.REMOTE: timing})
    guesses = [Guess(rank, Basis.LOOKAHEAD, rank, Tier.REMOTE) for rank in range(3)]

    def downloads(layers, needed):
        nonlocal now
        count = 0
        for _ in range(layers):
            guesser.arrive(0, needed, now)
            count += len(guesser.choose(0, guesses, list))
            now = _wave(timing, now, 1, lambda _: 1) + 20
        return count

    assert downloads(400, {0, 1, 2}) > 1000
    assert 0 < downloads(100, {100}) <= 8
    assert downloads(1, {0}) > 0


def test_a_time_from_before_a_read_began_takes_nothing_from_the_timing():
    timing = Timing()
    _wave(timing, 0.0, 1, lambda _: 0.001)
    timing.begin("guess", False, 5.0)
    timing.idle_s(4.0)
    assert timing.reads_in(1.0) == pytest.approx(1000, rel=0.01)
