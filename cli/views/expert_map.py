"""Draws where a model's experts are: layers down, experts across, and a panel for each tier."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

SHADES = "·░▒▓█"
PLAIN_SHADES = ".-+*#"
_MEANINGS = ("none", "<1/3", "<2/3", "<all", "all")
_SHARE = len(" 100%")
_GAP = "  "


class _Panel(NamedTuple):
    title: str
    letters: str
    """Of the places that it counts."""


_LOCAL, _MEMORY = _Panel("local", "lM"), _Panel("in memory", "Mm")


def draw_map(places: Mapping[int, str], width: int, height: int, shades: str = SHADES) -> list[str]:
    """`places` has a letter for each expert of each layer. A heading and a key come on top."""
    if not places:
        return []
    everything, experts = "".join(places.values()), max(map(len, places.values()))
    panels = [_LOCAL]
    if _count(everything, _MEMORY):
        # A panel that is all full would only take half of the width.
        is_whole = _count(everything, _LOCAL) == len(everything)
        panels = [_MEMORY] if is_whole else [_LOCAL, _MEMORY]
    label = max(len("layer"), 2 * len(str(max(places))) + 1)
    room = max(1, (width - label) // len(panels) - len(_GAP) - _SHARE)
    per_cell = math.ceil(experts / room)
    starts = range(0, experts, per_cell)

    def row(layers: Sequence[int]) -> str:
        text = ""
        for panel in panels:
            cells = ["".join(places[n][at : at + per_cell] for n in layers) for at in starts]
            drawn = "".join(shades[_level(_count(cell, panel), len(cell))] for cell in cells)
            whole = "".join(cells)
            text += f"{_GAP}{drawn}{percent(_count(whole, panel), len(whole)):>{_SHARE}}"
        return text

    layers = sorted(places)
    for per_row in (1, math.ceil(len(layers) / height)):
        groups = (layers[at : at + per_row] for at in range(0, len(layers), per_row))
        # Rows that look alike become one, so a whole install takes a single line.
        rows = [
            ([layer for group in alike for layer in group], text)
            for text, alike in itertools.groupby(groups, row)
        ]
        if len(rows) <= height:
            break
    span = len(starts) + _SHARE
    lines = [f"{'layer':>{label}}" + "".join(_GAP + _heading(p, experts, span) for p in panels)]
    for members, text in rows:
        name = f"{members[0]}-{members[-1]}" if len(members) > 1 else str(members[0])
        lines.append(f"{name:>{label}}{text}")
    drawn = "".join(text for _, text in rows)
    key = [f"{shade} {m}" for shade, m in zip(shades, _MEANINGS, strict=True) if shade in drawn]
    key += [f"({per_cell} experts a column)"] if per_cell > 1 else []
    indent = " " * label + _GAP
    return [*(line.rstrip() for line in lines), *_packed(key, indent, width)]


def percent(part: float, whole: float) -> str:
    """Neither 0% nor 100% unless it is exactly so."""
    if not whole:
        return "-"
    share = round(100 * part / whole)
    return "<1%" if part and not share else f"{min(share, 99 + (part >= whole))}%"


def _count(letters: str, panel: _Panel) -> int:
    return sum(map(letters.count, panel.letters))


def _level(part: int, whole: int) -> int:
    return 0 if not part else 4 if part == whole else 1 + 3 * part // whole


def _heading(panel: _Panel, experts: int, span: int) -> str:
    texts = (f"{panel.title}, experts 0-{experts - 1}", f"{panel.title} 0-{experts - 1}")
    return f"{next((text for text in texts if len(text) <= span), panel.title):<{span}.{span}}"


def _packed(items: Sequence[str], indent: str, width: int) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1] + _GAP + item) <= width:
            lines[-1] += _GAP + item
        else:
            lines.append(indent + item)
    return lines
