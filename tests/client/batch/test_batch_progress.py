import pytest

from deltafin.client.batch.progress import BatchProgress
from deltafin.daemon.protocol.activity import Activity


def line(made, left):
    return Activity("request 1", "answer", 0, 4, 9, 9, made, left, 1.0)


@pytest.mark.parametrize(
    ("progress", "words"),
    [
        ((10, 8, [line(5, None)] * 2, 0, 0, 5), "0 of 10 lines done, 10 tokens"),
        ((10, 8, [line(5, 15)] * 2, 0, 0, 5), "0 of 10 lines done, 10 tokens, up to 95 s left"),
        ((10, 4, [line(5, None)] * 2, 4, 40, 50), "4 of 10 lines done, 50 tokens, about 50 s left"),
        ((10, 0, [line(5, 15)], 9, 90, 50), "9 of 10 lines done, 95 tokens, at most 15 s left"),
    ],
)
def test_the_time_left_goes_by_the_lines_that_have_ended_or_else_by_their_limit(progress, words):
    assert BatchProgress(*progress).describe() == words
