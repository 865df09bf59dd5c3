"""A run's learning curves."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sg.runs.folder import Row

MAX_COLUMNS = 4
LEGEND_ENTRIES = 8
TITLES = {
    "val_error": "Validation error (%)",
    "cosine": "Cosine to the true gradient",
    "norm_ratio": "Norm relative to the true gradient",
    "sign_agreement": "Signs shared with the true gradient",
    "sg_norm": "Norm of the synthetic gradient",
    "predictor_loss": "Predictor loss",
}


@dataclass
class Panel:
    title: str
    per_cut: bool = False
    lines: dict[str, str] = field(default_factory=dict)  # label -> metric


def plot_curves(rows: list[Row], path: Path) -> None:
    panels = _panels(list(dict.fromkeys(name for row in rows for name in row)))
    lines = math.ceil(len(panels) / MAX_COLUMNS)
    columns = math.ceil(len(panels) / lines)
    figure = Figure(figsize=(4.2 * columns, 3.1 * lines), layout="constrained")
    for index, panel in enumerate(panels, start=1):
        _draw(figure.add_subplot(lines, columns, index), panel, rows)
    figure.savefig(path, dpi=110)


def depth_shades(count: int) -> np.ndarray:
    return colormaps["viridis"](np.linspace(0, 0.85, count))


def tidy(axes: Axes) -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _panels(metrics: list[str]) -> list[Panel]:
    panels = {"loss": Panel("Loss", lines={"training": "loss"})}
    for metric in sorted(metrics, key=lambda name: name.startswith("cut/")):
        if metric == "val_loss":
            panels["loss"].lines["validation"] = metric
        elif metric.startswith("val_"):
            title = TITLES.get(metric, f"Validation {metric.removeprefix('val_').replace('_', ' ')}")
            panels[metric] = Panel(title, lines={"validation": metric})
        elif metric.startswith("cut/"):
            cut, _, kind = metric.removeprefix("cut/").rpartition("/")
            title = TITLES.get(kind, kind.replace("_", " ").capitalize())
            panels.setdefault(f"cut/{kind}", Panel(title, per_cut=True)).lines[cut] = metric
    return list(panels.values())


def _draw(axes: Axes, panel: Panel, rows: list[Row]) -> None:
    shades = depth_shades(len(panel.lines))
    drawn: list[float] = []
    for shade, (label, metric) in zip(shades, panel.lines.items(), strict=True):
        points = [row for row in rows if row.get(metric) is not None]
        values = [row[metric] for row in points]
        colour = shade if panel.per_cut else "C1" if label == "validation" else "C0"
        marker = "." if len(points) <= 30 else None
        axes.plot([row["step"] for row in points], values, label=label, color=colour, marker=marker)
        drawn += values
    if drawn and min(drawn) > 0 and max(drawn) > 30 * min(drawn) and "loss" in panel.title.lower():
        axes.set_yscale("log")
    axes.set_title(panel.title, parse_math=False)
    axes.set_xlabel("Step")
    axes.set_xlim(left=0)
    tidy(axes)
    if panel.per_cut or len(panel.lines) > 1:
        # The shades run with depth, so a few entries explain many cuts.
        shown = axes.get_lines()[:: math.ceil(len(panel.lines) / LEGEND_ENTRIES)]
        legend = axes.legend(handles=shown, fontsize="small", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
