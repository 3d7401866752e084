"""The map of where experts are."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.cli.views.expert_map import PLAIN_SHADES, draw_map, percent


def test_a_small_model_shows_each_expert_and_alike_layers_share_a_row():
    places = {0: "Ml......", 1: "llllllll", 2: "llllllll", 3: ".......m"}
    assert draw_map(places, 60, 24, PLAIN_SHADES) == [
        "layer  local 0-7      in memory 0-7",
        "    0  ##......  25%  #.......  12%",
        "  1-2  ######## 100%  ........   0%",
        "    3  ........   0%  .......#  12%",
        "       . none  # all",
    ]


def test_a_whole_model_in_use_leaves_the_width_to_memory():
    assert draw_map({0: "Mlll"}, 60, 24, PLAIN_SHADES)[1] == "    0  #...  25%"


def test_k3_fits_sixty_columns_and_one_odd_expert_still_shows():
    places = dict.fromkeys(range(1, 93), "l" * 896)
    places[40] = "l" * 895 + "."
    places[92] = "M" + "l" * 895
    assert draw_map(places, 60, 24, PLAIN_SHADES) == [
        "layer  local, experts 0-895       in memory, experts 0-895",
        " 1-39  #################### 100%  ....................   0%",
        "   40  ###################*  99%  ....................   0%",
        "41-91  #################### 100%  ....................   0%",
        "   92  #################### 100%  -...................  <1%",
        "       . none  - <1/3  * <all  # all  (45 experts a column)",
    ]


@settings(max_examples=25)
@given(st.integers(1, 92), st.integers(1, 896), st.integers(40, 160), st.integers(1, 24))
def test_any_map_fits_and_covers_every_layer_once(layers, experts, width, height):
    rng = random.Random(0)
    places = {n: "".join(rng.choices(".lmM", k=experts)) for n in range(1, layers + 1)}
    lines = draw_map(places, width, height)
    assert max(map(len, lines)) <= width
    spans = [line.split()[0].split("-") for line in lines if line.endswith("%")]
    assert len(spans) <= height
    assert [n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)] == list(places)


def test_a_share_is_never_rounded_to_none_or_all():
    shares = [percent(part, 1000) for part in (0, 1, 500, 999, 1000)]
    assert shares == ["0%", "<1%", "50%", "99%", "100%"]
