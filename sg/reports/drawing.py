"""Panels of lines, sized for a page of a paper. The caller sets `STYLE` while it draws and saves."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from sg.runs.plots import tidy

# Publishers refuse the Type 3 fonts that are the default.
STYLE: Any = {"font.size": 8, "axes.titlesize": 8, "lines.linewidth": 1.2, "pdf.fonttype": 42}
# Okabe and Ito's colours, with dark and light ones in turn.
_COLOURS = ("#0072B2", "#E69F00", "#000000", "#CC79A7", "#009E73", "#56B4E9", "#D55E00")
# Six and seven have no common factor, so 42 lines differ without their colours.
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvXP"
_PANELS_ACROSS, _LEGEND_ENTRIES, _MARKERS_ON_A_CURVE = 3, 28, 5


@dataclass
class Series:
    style: dict[str, Any]
    errorbars: bool = False
    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    spread: list[float] = field(default_factory=list)

    def add(self, x: float, y: float, spread: float | None) -> Self:
        self.x.append(x)
        self.y.append(y)
        self.spread.append(spread or 0)
        return self


Lines = dict[str, Series]  # those of one panel, by name


def line_style(index: int) -> dict[str, Any]:
    """Each has its own dashes and marker, so that it can be told apart in grey."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def draw(panels: dict[str, Lines], x_title: str, y_title: str, ticks: Sequence[str], signed: bool) -> Figure:
    """All panels share both axes. `signed` values get a line at 0."""
    rows = math.ceil(len(panels) / _PANELS_ACROSS)
    columns = math.ceil(len(panels) / rows)
    named = {name: series for panel in panels.values() for name, series in panel.items() if name}
    if set(named) <= set(ticks):  # the axis already names each
        named = {}
    entries = list(named.items())[:: math.ceil(len(named) / _LEGEND_ENTRIES) or 1]
    width = 4.2 if columns == 1 else 6.8
    across = max(1, min(len(entries), int(width * 14.5 / (10 + max(map(len, named), default=0)))))
    height = (2.8 if columns == 1 else 2.3) * rows + 0.2 * math.ceil(len(entries) / across)
    figure = Figure(figsize=(width, height), layout="constrained")
    for index, (title, panel) in enumerate(panels.items()):
        first = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first)
        _draw_panel(axes, panel, list(named), bool(ticks))
        if signed:
            axes.axhline(0, color="0.3", lw=0.8, zorder=1)
        if ticks:
            _name_ticks(axes, ticks, room=40 // columns)
        axes.tick_params(
            which="both", labelleft=index % columns == 0, labelbottom=index + columns >= len(panels)
        )
        axes.set_title(textwrap.fill(title, int(width * 14 / columns)), parse_math=False)
        if index + columns >= len(panels):
            axes.set_xlabel(x_title, parse_math=False)
        if index % columns == 0:
            axes.set_ylabel(textwrap.fill(y_title, 28), parse_math=False)
    lines = [series for panel in panels.values() for series in panel.values()]
    _scale_shared_axes(figure.axes[0], lines, ticks, signed)
    if entries:
        handles = [Line2D([], [], markersize=3.5, **series.style) for _, series in entries]
        names = [name for name, _ in entries]
        legend = figure.legend(
            handles, names, loc="outside upper center", ncols=across, frameon=False, handlelength=3.6
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _draw_panel(axes: Axes, panel: Lines, names: list[str], on_ticks: bool) -> None:
    for name, series in panel.items():
        order = np.argsort(series.x)
        x, y, spread = (np.array(values, float)[order] for values in (series.x, series.y, series.spread))
        place = names.index(name) if name in names else 0
        if on_ticks and names:  # side by side, so that no bar hides another
            x += (place - (len(names) - 1) / 2) * min(0.07, 0.5 / len(names))
        if series.errorbars or len(x) == 1:
            axes.errorbar(x, y, spread, markersize=4, capsize=2, elinewidth=0.8, **series.style)
        else:
            every = math.ceil(len(x) / _MARKERS_ON_A_CURVE)
            axes.plot(x, y, markersize=3.5, markevery=(place % every, every), **series.style)
            axes.fill_between(x, y - spread, y + spread, color=series.style["color"], alpha=0.12, lw=0)
    tidy(axes)


def _scale_shared_axes(axes: Axes, lines: list[Series], ticks: Sequence[str], signed: bool) -> None:
    means = [y for series in lines for y in series.y if math.isfinite(y)]
    if means and not signed and min(means) > 0 and max(means) > 15 * min(means):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter())
    if ticks:
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    else:
        axes.set_xlim(0, 1.04 * max((x for series in lines for x in series.x), default=1))
        axes.locator_params(axis="x", nbins=5)


def _name_ticks(axes: Axes, ticks: Sequence[str], room: int) -> None:
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, ticks)) > room else {}
    axes.set_xticks(range(len(ticks)), ticks, parse_math=False, **slanted)
