"""Heat and what followed what."""

import numpy as np
import pytest

from deltafin.tiers.system.files import NewerFormatError
from deltafin.warmer import follows
from deltafin.warmer.follows import FollowCounts
from deltafin.warmer.heat import FOLLOWS, HALF_LIFE, HEAT, Heat
from support.running import catalog_of, flip_bit


@pytest.fixture
def load(tiny_granite, tmp_path):
    catalog = catalog_of(tiny_granite)
    return lambda: Heat(catalog, tmp_path)


def teach(heat, before, after, tokens=40):
    heat.add(0, np.tile(before, (tokens, 1)))
    heat.add(1, np.tile(after, (tokens, 1)), np.tile(before, (tokens, 1)))


def best(heat, ids):
    return set(np.argsort(-heat.likely(0, np.array([ids])))[:2])


def test_what_followed_wins_over_what_is_hot_also_after_a_restart(load):
    heat = load()
    assert not heat.likely(0, np.array([[0, 1]])).any()
    teach(heat, [0, 1], [4, 5])
    teach(heat, [2, 3], [6, 7], tokens=3000)
    heat.save()
    assert not heat.is_changed
    heat = load()
    assert (best(heat, [0, 1]), best(heat, [2, 3]), best(heat, [6, 7])) == ({4, 5}, {6, 7}, {6, 7})
    assert heat.likely(0, np.array([[0, 1], [2, 3]]))[4:].min() > 0.9
    assert not heat.likely(2, np.array([[0, 1]])).any()


def test_old_uses_fade(load):
    heat = load()
    teach(heat, [0, 1], [4, 5], tokens=HALF_LIFE)
    for _ in range(8):
        teach(heat, [0, 1], [6, 7], tokens=HALF_LIFE // 8)
    assert heat.values[1, 4] == pytest.approx(HALF_LIFE / 2, rel=1e-4)
    assert best(heat, [0, 1]) == {6, 7}


def test_counts_keep_their_proportions_beyond_a_byte():
    table = FollowCounts(2, 4)
    for _ in range(50):
        table.add(0, np.zeros((40, 1), np.uint16), np.repeat([[1], [2]], [30, 10], axis=0))
    assert table.counts[0, 0, 1] > 127
    assert table.counts[0, 0, 1] / table.counts[0, 0, 2] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("shape", [(92, 896), (200, 4096), (1, 8)])
def test_the_counts_are_bounded(shape):
    assert FollowCounts(*shape).counts.nbytes <= follows.MOST_BYTES


@pytest.mark.parametrize("name", [HEAT, FOLLOWS])
def test_a_damaged_file_starts_anew_and_a_newer_one_is_refused(load, tmp_path, caplog, name):
    heat, path = load(), tmp_path / name
    teach(heat, [0, 1], [4, 5])
    heat.save()
    flip_bit(path, path.read_bytes().index(b"values.npy") + 200)
    assert load().values.any() == (name != HEAT)
    assert "starts anew" in caplog.text
    np.savez(path, version=2)
    with pytest.raises(NewerFormatError, match=name):
        load()
