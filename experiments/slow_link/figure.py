"""Draws measured.json as figure.png."""

import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from sg.reports.drawing import STYLE, line_style

HERE = Path(__file__).parent
PEERS = {"pipelining": "PyTorch pipelining", "DDP": "PyTorch DDP"}


def draw(measured: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(6.8, 2.1), layout="constrained")
    panels = figure.subplots(1, len(measured), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (delay, link) in zip(panels, measured.items(), strict=True):
        runs = {name: run for name, run in link["systems"].items() if run["reached"]}
        bars = axes.barh(
            [PEERS.get(name, f"sg: {name}") for name in runs],
            [run["seconds"] for run in runs.values()],
            color=["0.65" if name in PEERS else line_style(0)["color"] for name in runs],
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.set_title(f"{delay} ms each way")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.15)
    panels[0].invert_yaxis()
    figure.supxlabel("Seconds to the same validation loss over a 200 Mb/s link (less is better)", fontsize=8)
    return figure


if __name__ == "__main__":
    with rc_context(STYLE):
        draw(json.loads((HERE / "measured.json").read_text())).savefig(HERE / "figure.png", dpi=150)
