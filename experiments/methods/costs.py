"""Adds each method's time and memory to a sweep's errors. Run it while the machine does nothing else."""

from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure

from sg.benchmark.measure import measure
from sg.benchmark.workload import EngineTrainer, Trainer
from sg.kernels import processor_name
from sg.reports.analysis import analysis_parser, write_analysis
from sg.reports.drawing import line_style
from sg.reports.formats import markdown
from sg.reports.report import Report, build_report
from sg.runs import compose
from sg.runs.assembly import build_data, build_engine, training_batches
from sg.sweeps.folder import SweepFolder

TIME, MEMORY = "Time of a step (ms)", "Peak memory of a step (MB)"


def trainers(sweep: Path) -> dict[str, Trainer]:
    trials = (SweepFolder(sweep).manifest() or {})["trials"]
    configs = {
        trial["point"]["variant"].strip("'"): compose(
            [*trial["overrides"], "device=cpu", "lr_schedule.horizon=100000"]
        )
        for trial in trials
        if trial["seed"] == trials[0]["seed"]
    }
    data = build_data(next(iter(configs.values())))
    return {
        name: EngineTrainer(build_engine(config, data), training_batches(config, data, 0))
        for name, config in configs.items()
    }


def with_costs(sweep: Path, seconds: float) -> Report:
    report = build_report([sweep], metrics=["val_error", "test_error"])
    costs = measure(trainers(sweep), torch.device("cpu"), seconds)
    for group in report.groups:
        cost = costs[group.labels["variant"]]
        # A cost does not depend on the seed, so it is measured once.
        group.finished[0].summary |= {TIME: cost["median_ms"], MEMORY: cost["peak_bytes"] / 1e6}
    timed_on = (
        "Costs",
        f"{processor_name()}, {torch.get_num_threads()} threads, medians of interleaved rounds",
    )
    return replace(report, metrics=[*report.metrics, TIME, MEMORY], facts=[*report.facts, timed_on])


def draw(report: Report) -> Figure:
    figure = Figure(figsize=(6.8, 0.6 + 0.17 * len(report.groups)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles = {"test_error": "Test error (%)", TIME: TIME, MEMORY: MEMORY}
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        means = [score.mean for group in report.groups if (score := group.score(name))]
        bars = axes.barh(
            [group.labels["variant"] for group in report.groups], means, color=line_style(0)["color"]
        )
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_xlabel(title)
        axes.margins(x=0.2, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = analysis_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="timed steps in all")
    options = parser.parse_args(arguments)
    report = with_costs(options.sweep, options.seconds)
    write_analysis(options.out, markdown(report), lambda: draw(report), dpi=150)


if __name__ == "__main__":
    main()
