"""Dissimilarity matrices, linear probes and weight norms for each hidden layer of a sweep's networks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from sg.data import Data
from sg.reports.analysis import analysis_parser, write_analysis
from sg.reports.drawing import line_style
from sg.reports.formats import markdown
from sg.reports.report import Report, build_report
from sg.reports.selection import Group
from sg.runs import load_trained
from sg.runs.plots import tidy

BASELINE = "Backprop"
PROBE, LIKENESS, NORM = "Probe's test error (%)", "Correlation with backprop's matrix", "Weight norm"
PROBE_SAMPLES, PER_CLASS, RIDGE = 10_000, 40, 1e-4


@dataclass
class Layers:
    """One network, with an entry for each hidden layer."""

    matrices: list[Tensor]
    measures: dict[str, list[float]]


def dissimilarity(features: Tensor) -> Tensor:
    """One minus the correlation between each two rows. A constant row correlates with nothing."""
    rows = F.normalize(features - features.mean(1, keepdim=True), dim=1)
    return 1 - rows @ rows.T


def likeness(first: Tensor, second: Tensor) -> float:
    """The correlation between two matrices, above the diagonal."""
    above = torch.ones_like(first, dtype=torch.bool).triu(1)
    return torch.corrcoef(torch.stack([first[above], second[above]]))[0, 1].item()


def probe_error(x: Tensor, y: Tensor, x_test: Tensor, y_test: Tensor) -> float:
    """Of a ridge regression from standardised features to one-hot labels, in per cent."""
    mean, scale = x.mean(0), x.std(0, correction=0).clamp_min(1e-8)
    x, x_test, targets = (
        ((x - mean) / scale).double(),
        ((x_test - mean) / scale).double(),
        F.one_hot(y).double(),
    )
    weights = torch.linalg.solve(x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1]), x.T @ targets)
    return 100 * ((x_test @ weights + targets.mean(0)).argmax(1) != y_test).double().mean().item()


@torch.no_grad()
def examine(model: nn.Sequential, data: Data) -> Layers:
    x, y = next(data.train.evaluation_batches(PROBE_SAMPLES))
    x_test, y_test = next(data.test.evaluation_batches(len(data.test)))
    by_class = torch.cat([torch.where(y_test == label)[0][:PER_CLASS] for label in y_test.unique()])
    layers = Layers([], {PROBE: [], LIKENESS: [], NORM: []})
    for layer in model[:-1]:
        x, x_test = layer(x), layer(x_test)
        linear = next(module for module in layer if isinstance(module, nn.Linear))
        layers.matrices.append(dissimilarity(x_test[by_class]))
        layers.measures[PROBE].append(probe_error(x, y, x_test, y_test))
        layers.measures[NORM].append(linear.weight.norm().item())
    return layers


def measure(report: Report) -> dict[str, dict[int, Layers]]:
    """By variant and seed."""
    networks: dict[str, dict[int, Layers]] = {}
    data = None
    for group in report.groups:
        for run in group.finished:
            model, data = load_trained(run.folder.path, data)
            networks.setdefault(group.labels["variant"], {})[run.seed] = examine(model, data)
    if report.keys != ["variant"] or len(networks.get(BASELINE, {})) < 2:
        raise SystemExit(f"The sweep must vary only the variant and the seed, with two runs of {BASELINE}.")
    for seeds in networks.values():
        for seed, layers in seeds.items():
            # Runs with one seed share their first weights, and backprop would be compared with itself.
            others = [each.matrices for other, each in networks[BASELINE].items() if other != seed]
            layers.measures[LIKENESS] = [
                float(np.mean([likeness(ours, each) for each in theirs]))
                for ours, *theirs in zip(layers.matrices, *others, strict=True)
            ]
    return networks


def shown_layers(networks: dict[str, dict[int, Layers]]) -> list[int]:
    depth = len(next(iter(networks[BASELINE].values())).matrices)
    return sorted({max(1, depth * quarter // 4) for quarter in range(5)})


def by_layer(report: Report, networks: dict[str, dict[int, Layers]]) -> Iterator[Group]:
    for layer in shown_layers(networks):
        for group in report.groups:
            runs = [replace(run) for run in group.finished]
            for run in runs:
                measures = networks[group.labels["variant"]][run.seed].measures
                run.summary |= {name: values[layer - 1] for name, values in measures.items()}
            yield Group(group.labels | {"Layer": str(layer)}, runs)


def tabulate(report: Report, networks: dict[str, dict[int, Layers]]) -> str:
    groups, metrics = list(by_layer(report, networks)), [PROBE, LIKENESS, NORM]
    layers = replace(report, keys=["Layer", "variant"], groups=groups, metrics=metrics, columns="variant")
    return markdown(replace(report, facts=[])).strip() + "\n\n" + markdown(layers)


def draw(networks: dict[str, dict[int, Layers]]) -> Figure:
    shown = shown_layers(networks)
    figure = Figure(figsize=(6.8, 2.4 + 1.15 * len(networks)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1.15 * len(networks), 2.2])
    grid = top.subplots(len(networks), len(shown), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    panels = bottom.subplots(1, 3)
    for index, (variant, seeds) in enumerate(networks.items()):
        for axes, layer in zip(grid[index], shown, strict=True):
            image = axes.imshow(seeds[min(seeds)].matrices[layer - 1].numpy(), vmin=0, vmax=1.5, cmap="gray")
            axes.set_title("" if index else f"Layer {layer}")
        grid[index, 0].set_ylabel(variant)
        style = line_style(index) | {"marker": ""}
        for axes, name in zip(panels, (PROBE, LIKENESS, NORM), strict=True):
            values = np.array([layers.measures[name] for layers in seeds.values()])
            depths = range(1, values.shape[1] + 1)
            axes.plot(depths, values.mean(0), label=variant, **style)
            axes.fill_between(depths, values.min(0), values.max(0), color=style["color"], alpha=0.18, lw=0)
            axes.set(xlabel="Layer", title=name, xticks=shown)
            tidy(axes)
    top.colorbar(image, ax=grid, label="1 - correlation", shrink=0.6)
    legend = panels[0].get_legend_handles_labels()
    bottom.legend(*legend, loc="outside lower center", ncols=len(networks), frameon=False)
    return figure


def main(arguments: list[str] | None = None) -> None:
    options = analysis_parser(__doc__).parse_args(arguments)
    report = build_report([options.sweep], metrics=["val_error", "test_error"])
    networks = measure(report)
    write_analysis(options.out, tabulate(report, networks), lambda: draw(networks), dpi=120)
    file = options.out / "figure.png"
    # A palette halves the file.
    Image.open(file).convert("RGB").quantize(256).save(file, optimize=True)


if __name__ == "__main__":
    main()
