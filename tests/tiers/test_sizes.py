import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_need, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8G", 8_000_000_000),
        ("8 GB", 8_000_000_000),
        (" 600mb ", 600_000_000),
        ("8\u00a0GB", 8_000_000_000),
        ("1.5TiB", 3 << 39),
        (".5k", 500),
        ("4096", 4096),
        ("64Ki", 65536),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1G", "0", "1,5G", "8 gigs", "1e9", "9" * 30, "nan"])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="write it like"):
        parse_size(text)


def test_sizes_print_with_three_digits():
    sizes = [0, 999, 999_600, 17_547_264, 1_559_965_606_912]
    assert [*map(format_size, sizes)] == ["0 B", "999 B", "1 MB", "17.5 MB", "1.56 TB"]


@given(st.integers(1, 10**13))
def test_a_need_that_is_typed_back_is_enough(size):
    assert size <= parse_size(format_need(size)) <= size * 1.01
