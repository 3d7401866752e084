"""Draws the results of `make bench`: each case against its peer, with its target."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.results import Row, load_results

INK, MET, MISSED = "#24292f", "#2b6cb0", "#c9772b"


def draw(rows: list[Row], path: Path) -> None:
    """The format follows the file's suffix."""
    rows = [row for row in rows if row.target and not row.is_time and not row.is_void]
    groups = {
        "Speed, as a multiple of llama.cpp's": [r for r in rows if r.peer.startswith("llama")],
        "Speed, as a multiple of the first release's": [r for r in rows if "thin" in r.name],
        "Share of the physical limit": [row for row in rows if row.is_share],
    }
    groups = {title: group for title, group in groups.items() if group}
    if not groups:
        return
    # A fixed salt and no date, so that equal results give an equal file.
    plt.rcParams.update({"svg.hashsalt": "deltafin", "svg.fonttype": "none", "font.size": 10})
    figure, panels = plt.subplots(
        len(groups),
        figsize=(8.5, 0.42 * len(rows) + 0.9 * len(groups) + 0.4),
        height_ratios=[len(group) for group in groups.values()],
        layout="constrained",
        squeeze=False,
    )
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
    for panel, (title, group) in zip(panels[:, 0], groups.items(), strict=True):
        _draw_panel(panel, title, group)
    figure.supxlabel(
        "Bars are medians, lines span the runs, and triangles are targets. Orange is a miss.",
        fontsize=9,
    )
    figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix == ".svg" else None)
    plt.close(figure)


def _draw_panel(panel, title: str, rows: list[Row]) -> None:
    widest = max(1, *(max(row.ratio_range[1], row.target) for row in rows))
    for place, row in enumerate(rows):
        panel.barh(place, row.ratio, 0.56, color=MET if row.is_met else MISSED)
        panel.plot(row.ratio_range, [place, place], color=INK, linewidth=1)
        panel.plot(row.target, place - 0.38, marker="v", color=INK, markersize=5)
        panel.text(
            1.12 * widest, place, row.show(row.ratio), ha="right", va="center", weight="bold"
        )
    panel.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    panel.set_yticks(range(len(rows)), [row.title.replace("`", "") for row in rows])
    panel.set(xlim=(0, 1.13 * widest), ylim=(len(rows) - 0.5, -0.6))
    panel.xaxis.set_major_formatter("{x:.0%}" if rows[0].is_share else "{x:g}x")
    panel.set_title(title, loc="left", fontsize=11, weight="bold")
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of `make bench`")
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    draw(load_results(options.results).rows, options.chart)


if __name__ == "__main__":
    main()
