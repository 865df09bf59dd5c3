"""A report's figures: the mean over seeds, with a band or a bar of one standard deviation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure

from sg.reports.drawing import Lines, Series, draw, line_style
from sg.reports.report import Report
from sg.reports.selection import Group, Score
from sg.reports.tables import PAIRED, baseline_name, label, name_of
from sg.reports.words import in_a_sentence, key_title, metric_title
from sg.runs.folder import Row
from sg.runs.plots import TITLES, depth_shades

MAX_PANELS = 24
_METHOD_KEYS = ("variant", "method")
_OVER_SEEDS = "Mean and one standard deviation over seeds."
_AXES = {"steps": ("step", "Step"), "time": ("wall_seconds", "Wall time (s)")}


@dataclass
class Picture:
    name: str
    caption: str
    figure: Figure


def pictures(report: Report) -> Iterator[Picture]:
    """Those for which the runs have data."""
    plots = _Plots(report)
    test = next((name for name in report.metrics if name.startswith("test_")), report.metrics[0])
    counterpart = test.replace("test_", "val_", 1) if test.startswith("test_") else "val_loss"
    validation = next((name for name in report.metrics if name.startswith("val_")), counterpart)
    yield from plots.scores(test)
    yield from plots.differences(test)
    for name, metric in (("validation", validation), ("training", "loss")):
        for axis in _AXES:
            yield from plots.curves(f"{name}-{axis}", metric, *_AXES[axis])
    for kind in ("cosine", "norm_ratio"):
        yield from plots.quality(kind)


class _Plots:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.groups = [group for group in report.groups if group.finished]
        self.rows = {id(group): [run.folder.metrics() for run in group.finished] for group in self.groups}
        varying = [key for key in report.keys if len({group.labels[key] for group in self.groups}) > 1]
        methods = [key for key in varying if key in _METHOD_KEYS]
        self.line_keys = [report.columns] if report.columns else (methods or varying)[:1]
        self.other_keys = [key for key in varying if key not in self.line_keys]
        names = dict.fromkeys(self.line(group) for group in self.groups)
        self.styles = {name: line_style(index) for index, name in enumerate(names)}
        ends_differ = any(len({run.summary["steps"] for run in group.finished}) > 1 for group in self.groups)
        self.curve_note = _OVER_SEEDS + " A line ends where its first seed stopped." * ends_differ

    def line(self, group: Group) -> str:
        return self.name(group, self.line_keys)

    def name(self, group: Group, keys: Sequence[str]) -> str:
        return name_of(self.report, group.labels, keys)

    def scores(self, metric: str) -> Iterator[Picture]:
        scored = [(group, score) for group in self.groups if (score := group.score(metric))]
        title = metric_title(metric)
        points = [(group, score.mean, score.deviation) for group, score in scored]
        yield from self._against_a_key("scores", points, title, _OVER_SEEDS)
        if len(self.styles) > 1 and metric != "train_seconds":
            panels: dict[str, Lines] = defaultdict(dict)
            for group, score in scored:
                seconds, series = group.score("train_seconds"), self._points(group)
                assert seconds is not None
                series.add(seconds.mean, score.mean, score.deviation).style |= {"linestyle": "none"}
                panels[self.name(group, self.other_keys)][self.line(group)] = series
            yield from _picture("scores-time", panels, metric_title("train_seconds"), title, _OVER_SEEDS)

    def differences(self, metric: str) -> Iterator[Picture]:
        points = [
            (each.group, difference.mean, difference.margin)
            for each in self.report.comparisons
            if (difference := each.difference(metric))
        ]
        if points:
            title = f"{metric_title(metric)} minus that of {baseline_name(self.report)}"
            yield from self._against_a_key("differences", points, title, PAIRED)

    def _points(self, group: Group) -> Series:
        return Series(dict(self.styles[self.line(group)]), errorbars=True)

    def _against_a_key(
        self, name: str, points: list[tuple[Group, float, float | None]], title: str, note: str
    ) -> Iterator[Picture]:
        if not (across := self.other_keys[-1:] or self.line_keys):
            return
        ticks = list(dict.fromkeys(label(self.report, group, across[0]) for group, *_ in points))
        with suppress(ValueError):  # names keep the sweep's order
            ticks = sorted(ticks, key=float)
        panels: dict[str, Lines] = defaultdict(dict)
        for group, mean, spread in points:
            panel = panels[self.name(group, self.other_keys[:-1])]
            # With one key, the axis names each point and there is one line.
            line = self.line(group) if self.other_keys or across[0] in _METHOD_KEYS else ""
            series = panel.setdefault(line, self._points(group))
            series.add(ticks.index(label(self.report, group, across[0])), mean, spread)
        yield from _picture(name, panels, key_title(across[0]), title, note, ticks)

    def curves(self, name: str, metric: str, axis: str, axis_title: str) -> Iterator[Picture]:
        panels: dict[str, Lines] = defaultdict(dict)
        for group in self.groups:
            series = _curve(Series(self.styles[self.line(group)]), self.rows[id(group)], metric, axis)
            if series.x:
                panels[self.name(group, self.other_keys)][self.line(group)] = series
        yield from _picture(name, panels, axis_title, metric_title(metric), self.curve_note)

    def quality(self, kind: str) -> Iterator[Picture]:
        """A panel for each group, and a line for each cut."""
        found = {
            id(group): dict.fromkeys(
                name.removeprefix("cut/").removesuffix(f"/{kind}")
                for row in self.rows[id(group)][0]
                for name in row
                if name.startswith("cut/") and name.endswith(f"/{kind}")
            )
            for group in self.groups
        }
        deepest_first = sorted(found.values(), key=len, reverse=True)
        cuts = list(dict.fromkeys(cut for names in deepest_first for cut in names))
        styles = {
            cut: line_style(index) | {"color": shade}
            for index, (cut, shade) in enumerate(zip(cuts, depth_shades(len(cuts)), strict=True))
        }
        panels = {
            self.name(group, [*self.line_keys, *self.other_keys]): {
                f"Cut after {cut}": _curve(
                    Series(styles[cut]), self.rows[id(group)], f"cut/{cut}/{kind}", "step"
                )
                for cut in found[id(group)]
            }
            for group in self.groups
            if found[id(group)]
        }
        yield from _picture(f"sg-{kind.replace('_', '-')}", panels, "Step", TITLES[kind], self.curve_note)


def _curve(series: Series, seeds: list[list[Row]], metric: str, axis: str) -> Series:
    """At the steps that every seed logged. Against time, a step sits at the seeds' mean time."""
    logged = [{row["step"]: row for row in rows if metric in row} for rows in seeds]
    for step in sorted(set.intersection(*map(set, logged))):
        rows = [each[step] for each in logged]
        score = Score.of([row[metric] for row in rows])
        series.add(fmean(row[axis] for row in rows), score.mean, score.deviation)
    return series


def _picture(
    name: str, panels: dict[str, Lines], x: str, y: str, note: str, ticks: Sequence[str] = ()
) -> Iterator[Picture]:
    if not panels:
        return
    caption = f"{y} against {in_a_sentence(x)}. {note}"
    if len(panels) > MAX_PANELS:
        caption += f" The first {MAX_PANELS} of {len(panels)} panels."
    signed = name in ("differences", "sg-cosine")
    yield Picture(name, caption, draw(dict(list(panels.items())[:MAX_PANELS]), x, y, ticks, signed))
