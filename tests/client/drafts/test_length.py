"""Draft lengths on a simulated clock."""

import itertools
import random

import pytest

from deltafin.client.drafts.drafter import DraftToken
from deltafin.client.drafts.length import MOST_DRAFTS, DraftLength, PassEstimate
from deltafin.client.drafts.ngram import NgramDrafter


class Simulation:
    def __init__(self):
        self.now, self.random = 0.0, random.Random(0)
        self.lengths = DraftLength(lambda: self.now)

    def run(self, right, row_cost, token_cost=0.0, passes=300):
        """The speed against plain decoding, and the drafts' mean length."""

        def draft_tokens():
            while True:
                self.now += token_cost
                yield DraftToken(1)

        started, tokens, drafted = self.now, 0, 0
        for _ in range(passes):
            draft = self.lengths.draft(draft_tokens(), 100, PassEstimate(1, 1))
            truth = [int(self.random.random() < right) for _ in range(len(draft.ids) + 1)]
            accepted = len([*itertools.takewhile(bool, truth[:-1])])
            seconds = (1 + row_cost * len(draft.ids)) * self.random.uniform(0.9, 1.1)
            self.now += seconds
            self.lengths.note_pass(1 + len(draft.ids), seconds)
            self.lengths.note_tokens(draft, truth[: accepted + 1])
            tokens, drafted = tokens + accepted + 1, drafted + len(draft.ids)
        return tokens / (self.now - started), drafted / passes


@pytest.mark.parametrize("token_cost", [0.001, 0.1, 2])
@pytest.mark.parametrize("row_cost", [0.1, 0.5, 1])
@pytest.mark.parametrize("right", [0, 0.3, 0.6, 0.9, 1])
def test_the_speed_comes_near_that_of_the_best_fixed_length(right, row_cost, token_cost):
    best = max(
        sum(right**depth for depth in range(length + 1)) / (1 + (row_cost + token_cost) * length)
        for length in range(MOST_DRAFTS + 1)
    )
    speed, _ = Simulation().run(right, row_cost, token_cost, passes=600)
    assert speed > max(0.85 * best, 0.95)


@pytest.mark.parametrize("token_cost", [0.001, 0.1])
def test_drafts_stop_when_they_fail_and_return_when_they_would_not(token_cost):
    simulation = Simulation()
    lengths = [simulation.run(right, 0.2, token_cost)[1] for right in (1, 0, 0, 1, 1)]
    assert lengths[2] == 0
    assert min(lengths[0], lengths[4]) > 10


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9, 2, 7]),
        ([2, 5, 2, 6, 8, 2], [6, 8, 2, 6, 8]),
        ([7, 7], [7] * 5),
    ],
)
def test_ngrams_continue_the_longest_and_then_the_latest_match(ids, expected):
    lookup = NgramDrafter().start()
    next(lookup.draft_tokens(ids[:1]), None)
    assert [drafted.token for drafted in itertools.islice(lookup.draft_tokens(ids), 5)] == expected


def from_a_drive(rows):
    """A pass's seconds where each row has 8 of 32 experts, and reading them is all that counts."""
    return 4 * (1 - 0.75**rows) + 0.004 * rows


@pytest.mark.parametrize("quiet", [0, 3, 20, 120])
def test_sure_drafts_grow_to_their_limit_where_further_rows_read_nothing_and_prose_stays_short(
    quiet,
):
    lengths, rng = DraftLength(lambda: 0.0), random.Random(0)

    def run(chance, passes):
        tokens = seconds = 0
        for _ in range(passes):
            draft = lengths.draft(itertools.repeat(DraftToken(1, chance)), 100, PassEstimate(1, 1))
            truth = [int(rng.random() < chance) for _ in range(len(draft.ids) + 1)]
            accepted, rows = len([*itertools.takewhile(bool, truth[:-1])]), 1 + len(draft.ids)
            lengths.note_pass(rows, from_a_drive(rows))
            lengths.note_tokens(draft, truth[: accepted + 1])
            tokens, seconds = tokens + accepted + 1, seconds + from_a_drive(rows)
        return len(draft.ids), tokens / seconds

    for _ in range(quiet):
        lengths.draft(iter(()), 100, PassEstimate(1, 1))
        lengths.note_pass(1, from_a_drive(1))
    assert max(run(0.999, 1)[0] for _ in range(12)) == MOST_DRAFTS
    assert run(0.25, 300)[1] > 0.97 / from_a_drive(1)
