"""Compares each run's training loss with the least that a linear model can have."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from sg.losses import default_loss
from sg.reports.analysis import analysis_parser, write_analysis
from sg.reports.drawing import line_style
from sg.reports.formats import markdown
from sg.reports.report import Report, build_report
from sg.runs import load_trained
from sg.runs.plots import tidy

EXCESS = "Training loss above the optimum"
KEYS = ["Loss", "Dimensions", "Label noise", "Optimum"]
FLOOR = 1e-7  # logged losses are float32


def least_loss(x: Tensor, y: Tensor) -> float:
    """On separable data the log loss has no minimum, and this is its infimum, 0."""
    x = x.double()
    if y.is_floating_point():
        x = F.pad(x, (0, 1), value=1.0)
        return F.mse_loss(x @ torch.linalg.lstsq(x, y.double()).solution, y.double()).item()
    fitted = LogisticRegression(C=np.inf, tol=1e-12, max_iter=1000).fit(x, y)
    margins = torch.from_numpy(fitted.decision_function(x)) * (2 * y - 1)
    return 0.0 if margins.min() > 0 else F.softplus(-margins).mean().item()


def measure(sweep: Path) -> Report:
    """The sweep's report, with the excess loss as its metric. Each run's summary gains it, in memory."""
    report = build_report([sweep], columns="variant")
    groups = [group for group in report.groups if group.finished]
    optima: dict[str, float] = {}
    for group in groups:
        for run in group.finished:
            model, data = load_trained(run.folder.path)
            x, y = next(data.train.evaluation_batches(len(data.train)))
            if data.fingerprint not in optima:
                optima[data.fingerprint] = least_loss(x, y)
            optimum = run.summary["optimum"] = optima[data.fingerprint]
            loss = default_loss(model.double()(x.double()), y.double() if y.is_floating_point() else y)
            run.summary[EXCESS] = loss.item() - optimum
        labels = (
            "squared" if y.is_floating_point() else "log",
            str(x.shape[1]),
            str(run.folder.record()["config"]["data"]["noise"]),
            f"{optimum:.4f}" if optimum else "0 (not attained)",
        )
        group.labels |= dict(zip(KEYS, labels, strict=True))
    return replace(report, keys=[*KEYS, "variant"], groups=groups, metrics=[EXCESS])


def draw(report: Report) -> Figure:
    losses = list(dict.fromkeys(group.labels["Loss"] for group in report.groups))
    sets = list(dict.fromkeys((g.labels["Dimensions"], g.labels["Label noise"]) for g in report.groups))
    variants = list(dict.fromkeys(group.labels["variant"] for group in report.groups))
    figure = Figure(figsize=(1.7 * max(len(sets), 4), 0.6 + 1.7 * len(losses)), layout="constrained")
    panels = figure.subplots(len(losses), len(sets), sharex=True, sharey=True, squeeze=False)
    lines = {}
    for group in report.groups:
        loss, dimensions, noise, variant = (group.labels[key] for key in [*KEYS[:3], "variant"])
        axes = panels[losses.index(loss), sets.index((dimensions, noise))]
        style = line_style(variants.index(variant)) | {"marker": "", "lw": 0.8}
        for run in group.finished:
            rows = run.folder.metrics()
            excess = [max(row["loss"] - run.summary["optimum"], FLOOR) for row in rows]
            (lines[variant],) = axes.semilogy([row["step"] for row in rows], excess, **style)
        tidy(axes)
    for axes, (dimensions, noise) in zip(panels[0], sets, strict=True):
        axes.set_title(f"{dimensions} dimensions, noise {noise}")
    for axes, loss in zip(panels[:, 0], losses, strict=True):
        axes.set_ylabel(f"Excess {loss} loss")
    for axes in panels[-1]:
        axes.set_xlabel("Step")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def main(arguments: list[str] | None = None) -> None:
    options = analysis_parser(__doc__).parse_args(arguments)
    report = measure(options.sweep)
    write_analysis(options.out, markdown(report), lambda: draw(report), dpi=130)


if __name__ == "__main__":
    main()
